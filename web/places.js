// The nodes of the open workflow as a prompt sees them.
// A node in a subgraph has one place for each use of that subgraph.
import { app } from "../../scripts/app.js";

const BYPASSED = 4;

export const isPackNode = (node) => node.constructor.nodeData?.category === "W6A8";

// `host` is the place of the subgraph's node, and `id` is the node's key in a prompt.
function placeOf(node, host) {
  const runs = (host?.runs ?? true) && node.mode === LiteGraph.ALWAYS;
  return { node, host, runs, id: host ? `${host.id}:${node.id}` : `${node.id}` };
}

export function* places(graph = app.rootGraph, host = null) {
  for (const node of graph.nodes) {
    const place = placeOf(node, host);
    yield place;
    if (node.subgraph) yield* places(node.subgraph, place);
  }
}

function sourceOfLink(link, graph, host) {
  if (!link) return {};
  if (link.originIsIoNode) return host ? sourceOf(host, host.node.inputs[link.origin_slot]) : null;

  const node = graph.getNodeById(link.origin_id);
  if (!node || node.mode === LiteGraph.NEVER) return {};
  const place = placeOf(node, host);
  if (node.mode === BYPASSED) {
    const passed = node.inputs.filter((input) => input.type === node.outputs[link.origin_slot].type);
    return passed.length === 1 ? sourceOf(place, passed[0]) : null;
  }
  if (node.subgraph) {
    const [inner] = node.subgraph.outputNode.slots[link.origin_slot].getLinks();
    return sourceOfLink(inner, node.subgraph, place);
  }
  if (node.type === "Reroute") return sourceOf(place, node.inputs[0]);
  if (node.type === "PrimitiveNode") return { widget: node.widgets?.[0] };
  return node.isVirtualNode ? null : { place };
}

// What an input gets: { place } for a node's output, { widget } for a value, or {} for nothing.
// It is null where only another pack can tell.
export function sourceOf({ node, host }, input) {
  const linked = sourceOfLink(input.link == null ? null : node.graph.getLink(input.link), node.graph, host);
  if (!linked || linked.place || linked.widget) return linked;
  return { widget: input.widget && node.getWidgetFromSlot(input) };
}
