// The results inside a subgraph, as a label in the title bar of its node. Such a node can hold no widget of ours.
import { app } from "../../scripts/app.js";
import { button, element } from "./parts.js";
import { openResults, resultView } from "./result_view.js";

const HEIGHT = 20; // also its least width
const RIGHT_MARGIN = 36; // for the button that opens the subgraph
const TITLE_MARGINS = 52;

const layer = element("div", "w6a8-chips");
const ruler = document.createElement("canvas").getContext("2d");
let chips = new Map(); // by node

function chipFor(shown) {
  const views = shown.map(({ result, isFaded }) => resultView(result, isFaded));
  const warning = views.map((view) => view.querySelector(".w6a8-warning")).find(Boolean);
  const first = warning ?? views[0].querySelector("h3, p");
  const chip = button(`${warning ? "" : "✓ "}${first?.textContent ?? ""}`, "w6a8-chip", () => openResults(shown));
  chip.title = `Show the results of ${shown.map(({ title }) => title).join(", ")}`;
  chip.classList.toggle("w6a8-chip-warning", Boolean(warning));
  chip.classList.toggle(
    "w6a8-faded",
    shown.some(({ isFaded }) => isFaded),
  );
  return chip;
}

// A chip takes only room that the title leaves, and at most half of the bar, by which the node is dragged.
function position(node, chip) {
  const [x, y, width] = [node.pos[0], node.pos[1], node.size[0]];
  const right = x + width - RIGHT_MARGIN;
  const middle = y - LiteGraph.NODE_TITLE_HEIGHT / 2;
  ruler.font = node.titleFontStyle;
  const free = width - RIGHT_MARGIN - TITLE_MARGINS - ruler.measureText(node.title).width;
  const room = Math.max(Math.min(free, width / 2), HEIGHT);

  const { graph } = app.canvas;
  const isOnTop = (at) => graph.getNodeOnPos(at, middle) === node;
  chip.hidden = node.graph !== graph || node.collapsed || !isOnTop(right) || !isOnTop(right - room);
  Object.assign(chip.style, { left: `${right}px`, top: `${middle}px`, maxWidth: `${room}px` });
}

function positionAll() {
  if (!chips.size) return;
  const { scale, offset } = app.canvas.ds;
  layer.style.transform = `scale(${scale}) translate(${offset[0]}px, ${offset[1]}px)`;
  chips.forEach((chip, node) => position(node, chip));
}

export function addChipLayer() {
  const { canvas } = app;
  canvas.canvas.after(element("div", "w6a8-chip-frame", layer));
  const { onDrawForeground } = canvas;
  canvas.onDrawForeground = (...given) => {
    positionAll();
    return onDrawForeground?.apply(canvas, given);
  };
}

const lastShown = new WeakMap(); // by chip
const isSame = (a, b) =>
  a?.length === b.length && b.every((one, i) => Object.keys(one).every((k) => a[i][k] === one[k]));

// `byNode` maps subgraphs' nodes to lists of { title, result, isFaded }. A chip that is being clicked must stay.
export function showChips(byNode) {
  const before = chips;
  chips = new Map();
  for (const [node, shown] of byNode) {
    const chip = isSame(lastShown.get(before.get(node)), shown) ? before.get(node) : layer.appendChild(chipFor(shown));
    lastShown.set(chip, shown);
    chips.set(node, chip);
  }
  for (const [node, chip] of before) if (chips.get(node) !== chip) chip.remove();
  positionAll();
}
