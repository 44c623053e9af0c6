// Carries out swaps in a saved form of the workflow, which the editor then loads as it does for an undo.
// So promoted widgets, both renderers and nodes of packs that are not installed need no care of their own.
import { app } from "../../scripts/app.js";
import { GGUF_PACK, KINDS } from "./loader_kinds.js";

const LINK_SLOT = 4; // where a link that is saved as a list has its target's slot

function registryId(type) {
  const kind = KINDS.find((kind) => kind.type === type);
  return !kind ? "comfy-w6a8" : kind.isGguf ? GGUF_PACK : "comfy-core";
}

// All that is not named here stays, such as the id, the outputs with their links, and the files' download links.
function swapped(old, { type, values, names }) {
  const node = LiteGraph.createNode(type);
  for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
  const { inputs, widgets_values, widgets_values_named } = node.serialize();
  for (const { name, link, label } of old.inputs ?? []) {
    Object.assign(inputs.find((input) => input.name === names[name]) ?? {}, { link, label });
  }
  const { ver, aux_id, ...properties } = old.properties ?? {};
  properties.cnr_id = registryId(type);
  return { ...old, type, inputs, widgets_values, widgets_values_named, properties, showAdvanced: undefined };
}

function retarget(graph, oldInputs, node, names) {
  for (const link of graph.links ?? []) {
    const slot = node.inputs.findIndex((input) => input.link === (link.id ?? link[0]));
    if (slot >= 0) link[Array.isArray(link) ? LINK_SLOT : "target_slot"] = slot;
  }
  for (const link of graph.floatingLinks ?? []) {
    if (`${link.target_id}` !== `${node.id}`) continue;
    const wanted = names[oldInputs[link.target_slot]?.name];
    const slot = node.inputs.findIndex(({ name }) => name === wanted);
    link.target_slot = Math.max(slot, 0);
  }
}

// An app lists its inputs as [node id, widget name], or as ["graph id:node id:widget name", widget name].
function renameAppInputs(workflow, nodeId, names) {
  for (const input of workflow.extra?.linearData?.inputs ?? []) {
    const [id, name] = input;
    const ending = `:${nodeId}:${name}`;
    if (!names[name] || !(`${id}` === `${nodeId}` || `${id}`.endsWith(ending))) continue;
    if (`${id}`.endsWith(ending)) input[0] = id.slice(0, -name.length) + names[name];
    input[1] = names[name];
  }
}

export async function applySwaps(plans) {
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
  tracker.captureCanvasState();
  const workflow = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  const subgraphs = workflow.definitions?.subgraphs ?? [];

  for (const plan of plans) {
    const graph = plan.node.graph === app.rootGraph ? workflow : subgraphs.find(({ id }) => id === plan.node.graph.id);
    const index = graph.nodes.findIndex(({ id }) => `${id}` === `${plan.node.id}`);
    const old = graph.nodes[index];
    graph.nodes[index] = swapped(old, plan);
    retarget(graph, old.inputs ?? [], graph.nodes[index], plan.names);
    renameAppInputs(workflow, old.id, plan.names);
  }

  tracker.redoQueue.length = 0;
  await tracker.updateState([workflow], tracker.undoQueue);
}
