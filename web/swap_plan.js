// Decides for each loader of the open workflow what takes its place, or why it stays.
// A plan is { node, type, values, names, lost, files } or { node, reason }. `names` maps old inputs to new ones.
import { FILE_INPUTS, KINDS, NONE } from "./loader_kinds.js";
import { isPackNode, places, sourceOf } from "./places.js";

// A node that makes one of these samples with the model that it is given, or hands it on.
const SAMPLING_OUTPUTS = /MODEL|LATENT|GUIDER|SIGMAS|SAMPLER|CONDITIONING|MATCHTYPE|\*/;

// A node of a pack that is not installed keeps what was saved.
const typeOf = (node) => node.last_serialization?.type ?? node.type;
const inputOf = (node, name) => node.inputs?.find((input) => input.name === name);
const isLinked = (node, name) => inputOf(node, name)?.link != null;
const widgetValues = (node) => Object.fromEntries((node.widgets ?? []).map(({ name, value }) => [name, value]));
const inverted = (names) => Object.fromEntries(Object.entries(names).flatMap(([a, b]) => (b ? [[b, a]] : [])));
const renamed = (values, names) => Object.fromEntries(Object.entries(names).map(([from, to]) => [to, values[from]]));

// The values that an input has at the node's places. A promoted widget's are on the subgraph's nodes.
function valuesOf(uses, name) {
  const at = (place) => (isLinked(place.node, name) ? sourceOf(place, inputOf(place.node, name))?.widget : null);
  return [...new Set(uses.map((place) => at(place)?.value ?? widgetValues(place.node)[name]))];
}

const isOpaque = (node) => node && !node.subgraph && (node.isVirtualNode || !node.constructor.nodeData);

const neverSamples = ({ node }) =>
  node.constructor.nodeData?.python_module?.startsWith("comfy_extras") &&
  node.outputs.length > 0 &&
  !node.outputs.some((output) => SAMPLING_OUTPUTS.test(output.type));

// Detectors and depth models come through the same loaders as diffusion models.
function whyNoDiffusionModel(node, all) {
  const [model, ...others] = node.outputs ?? [];
  if (model?.type !== "MODEL") return null;
  if (!model.links?.length) return others.some(({ links }) => links?.length) && "its diffusion model is not used";
  if (model.links.some((id) => isOpaque(node.graph.getNodeById(node.graph.getLink(id)?.target_id)))) return null;

  const takes = (place, input) => input.type === "MODEL" && sourceOf(place, input)?.place?.node === node;
  const users = all.filter((place) => !place.node.subgraph && place.node.inputs?.some((input) => takes(place, input)));
  return users.length && users.every(neverSamples) && `its model goes to ${users[0].node.title}, not to a sampler`;
}

function planToPack(kind, uses, all) {
  const { node } = uses[0];
  const saved = node.last_serialization?.widgets_values;
  const old = saved
    ? Object.fromEntries(Object.keys(kind.inputs).map((name, i) => [name, saved[i]]))
    : widgetValues(node);
  const dropped = Object.keys(kind.inputs).filter((name) => !kind.inputs[name]);
  const linked = dropped.find((name) => isLinked(node, name));
  if (linked) return { node, reason: `its ${linked} is linked or promoted, and the W6A8 loader has no such input` };
  if (old.device === "cpu")
    return { node, reason: "it is set to run on the CPU, and the W6A8 loader has no such input" };
  if (isLinked(node, "type") && valuesOf(uses, "type").some((type) => kind.types?.[type])) {
    return { node, reason: "its type is linked or promoted, and the W6A8 loader has another name for that type" };
  }
  const reason = whyNoDiffusionModel(node, all);
  if (reason) return { node, reason };

  const names = Object.fromEntries(Object.entries(kind.inputs).filter(([, ours]) => ours));
  const values = { ...renamed(old, names), ...kind.fixed };
  if (kind.types?.[values.type]) values.type = kind.types[values.type];
  const lost = dropped.filter((name) => old[name] && old[name] !== "default").map((name) => `${name} ${old[name]}`);
  return { node, type: kind.ours, values, names, lost, files: [] };
}

// The pack's loader takes its files in any of its inputs, and a stock loader in its first ones.
function namesFor(kind, used) {
  const names = inverted(kind.inputs);
  const wanted = Object.keys(names).filter((name) => name in FILE_INPUTS);
  if (wanted.map((name) => FILE_INPUTS[name]).join() !== used.map((name) => FILE_INPUTS[name]).join()) return null;
  const files = Object.fromEntries(used.map((name, index) => [name, names[wanted[index]]]));
  return names.type ? { ...files, type: names.type } : files;
}

function planToStock(uses) {
  const { node } = uses[0];
  const kinds = KINDS.filter((kind) => kind.ours === node.type && LiteGraph.registered_node_types[kind.type]);
  if (!kinds.length)
    return { node, reason: "ComfyUI has no loader to put in its place. Remove or replace it before you share" };

  const old = widgetValues(node);
  const filesIn = (name) => (name in old ? valuesOf(uses, name).filter((file) => file !== NONE) : []);
  const used = Object.keys(FILE_INPUTS).filter((name) => filesIn(name).length);
  const files = used.flatMap((input) => filesIn(input).map((name) => ({ folder: FILE_INPUTS[input], name })));
  const hasGguf = files.some(({ name }) => /\.gguf$/i.test(name));
  const fitting = kinds.filter((kind) => namesFor(kind, used));
  const kind = fitting.find((kind) => hasGguf && kind.isGguf) ?? fitting[0];
  if (!kind) return { node, reason: "no stock loader takes these files together" };

  const names = namesFor(kind, used);
  const linked = node.inputs.find(({ name, link }) => link != null && !(name in names));
  if (linked)
    return { node, reason: `its ${linked.name} is linked or promoted, and the stock loader has no such input` };

  const values = renamed(old, names);
  if (names.type) {
    const known = LiteGraph.createNode(kind.type).widgets.find(({ name }) => name === "type").options.values;
    const ours = node.widgets.find(({ name }) => name === "type").options.values;
    const stockName = (type) => (isLinked(node, "type") ? type : (inverted(kind.types ?? {})[type] ?? type));
    const unknown = valuesOf(uses, "type").find((type) => ours.includes(type) && !known.includes(stockName(type)));
    if (unknown) return { node, reason: `${LiteGraph.registered_node_types[kind.type].title} has no type ${unknown}` };
    values.type = stockName(old.type);
  }

  const defaults = widgetValues(LiteGraph.createNode(node.type));
  const isLost = (name) =>
    !(name in names) && name !== "type" && !(name in FILE_INPUTS) && old[name] !== defaults[name];
  const lost = Object.keys(defaults)
    .filter(isLost)
    .map((name) => `${name} ${old[name]}`);
  return { node, type: kind.type, values, names, lost, files };
}

const byNode = (all) => [...Map.groupBy(all, ({ node }) => node).values()];

export const swappableKind = (node) => KINDS.find((kind) => kind.type === typeOf(node) && !kind.isOneWay);

// Such as a loader for several GPUs, or for a model that is no diffusion model.
const isOtherLoader = (node) =>
  !isPackNode(node) &&
  !node.subgraph &&
  /loader/i.test(typeOf(node)) &&
  node.outputs?.some(({ type }) => type === "MODEL" || type === "CLIP") &&
  !node.inputs?.some(({ type }) => type === "MODEL" || type === "CLIP");

export function plansToPack() {
  const all = [...places()];
  return byNode(all).flatMap((uses) => {
    const { node } = uses[0];
    const kind = swappableKind(node);
    if (kind) return [planToPack(kind, uses, all)];
    return isOtherLoader(node) ? [{ node, reason: "no W6A8 loader does its job. Apply W6A8 can follow it" }] : [];
  });
}

export const plansToStock = () => byNode([...places()].filter(({ node }) => isPackNode(node))).map(planToStock);
