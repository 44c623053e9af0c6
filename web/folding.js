// Folds a node's advanced inputs in the classic renderer, which shows them all. Nodes 2.0 folds them by itself.
import { app } from "../../scripts/app.js";
import { button } from "./parts.js";

function toggle(node) {
  const room = node.size[1] - node.computeSize()[1];
  app.canvas.emitBeforeChange();
  node.showAdvanced = !node.showAdvanced;
  node.setSize([node.size[0], node.computeSize()[1] + room]);
  node.setDirtyCanvas(true, true);
  app.canvas.emitAfterChange();
}

// Returns the button that unfolds them, or null if the node has none.
export function foldAdvancedInputs(node) {
  const advanced = (node.widgets ?? []).filter((widget) => widget.options.advanced);
  if (!advanced.length) return null;
  const defaults = new Map(advanced.map((widget) => [widget, widget.value]));
  const isUnlinked = (widget) => node.getSlotFromWidget(widget)?.link == null;
  const isFolded = (widget) => defaults.has(widget) && isUnlinked(widget) && !node.showAdvanced;
  const foldUnlinked = () => {
    for (const widget of advanced) widget.advanced = isUnlinked(widget);
  };
  foldUnlinked();

  const { getLayoutWidgets, onConnectionsChange, onDrawForeground } = node;
  node.onConnectionsChange = (...given) => {
    foldUnlinked();
    return onConnectionsChange?.apply(node, given);
  };
  // The renderer would leave a gap for each folded input, and never give the room back.
  node.getLayoutWidgets = () => getLayoutWidgets.call(node).filter((widget) => !isFolded(widget));
  node.toggleAdvanced = () => toggle(node);

  // It tells of folded inputs that are set, because they change the result unseen.
  const control = button("", "w6a8-fold", () => toggle(node));
  node.onDrawForeground = (...given) => {
    const folded = advanced.filter(isFolded);
    const set = folded.filter((widget) => widget.value !== defaults.get(widget));
    const label = node.showAdvanced ? "Fewer ▴" : `${folded.length} more${set.length ? `, ${set.length} set` : ""} ▾`;
    if (control.textContent !== label) control.textContent = label;
    control.title = set.map(({ name, value }) => `${name}: ${value}`).join("\n");
    return onDrawForeground?.apply(node, given);
  };
  return control;
}
