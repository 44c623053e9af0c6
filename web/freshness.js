// Whether a result still describes its node: has an input changed since the prompt that made it?
import { isPackNode, sourceOf } from "./places.js";

// A result is about a model, so a new seed or prompt upstream does not outdate it.
const FOLLOWED_TYPES = ["MODEL", "CLIP", "VAE"];

// Some widgets never queue the value that they hold.
function isComparable(node, widget) {
  if (typeof widget.value === "object") return false;
  return !widget.serializeValue || (isPackNode(node) && !/[%{]|\/[/*]/.test(widget.value));
}

function inputIsUnchanged(place, input, prompt, seen) {
  const queued = prompt[place.id].inputs[input.name];
  const source = sourceOf(place, input);
  if (!source) return true;
  if (source.widget) {
    return queued === undefined || !isComparable(place.node, source.widget) || source.widget.value === queued;
  }
  if (!source.place) return !Array.isArray(queued);
  if (queued?.[0] !== source.place.id) return false;
  return !(input.widget || FOLLOWED_TYPES.includes(input.type)) || isUnchanged(source.place, prompt, seen);
}

export function isUnchanged(place, prompt, seen = new Set()) {
  if (seen.has(place.id)) return true;
  seen.add(place.id);
  if (prompt[place.id]?.class_type !== place.node.comfyClass) return false;
  return place.node.inputs.every((input) => inputIsUnchanged(place, input, prompt, seen));
}
