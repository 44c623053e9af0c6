// The box at the foot of a node that holds its result.
import { app } from "../../scripts/app.js";
import { compareView } from "./compare_view.js";
import { inspectView } from "./inspect_view.js";
import { element, note, warning } from "./parts.js";

const VIEWS = { inspect: inspectView, compare: compareView };
const REPORT_WIDTH = 400;
const TEXT_ROOM = 40; // at its least height, a text box shows two lines
const MARGIN = 10; // what the frontend leaves around a DOM widget

const panels = new WeakMap();

class Panel {
  result = null;
  #content = element("div", "w6a8-content");
  #height = 0;
  #grownBy = 0;
  #observer = new ResizeObserver(() => requestAnimationFrame(() => this.#fit()));

  constructor(node) {
    this.node = node;
    const box = element("div", "w6a8-panel", this.#content);
    this.widget = node.addDOMWidget("w6a8_result", "w6a8", box, {
      getMinHeight: () => this.#height,
      hideInPanel: true,
      hideOnZoom: false,
      margin: MARGIN,
      serialize: false, // not an input of the prompt
    });
    this.widget.serialize = false; // and not a value of the saved workflow
    box.addEventListener("wheel", passToCanvas, { passive: false });
    this.#observer.observe(this.#content); // text wraps, so the height is known only once it is laid out
  }

  fill(result, parts) {
    this.result = result;
    this.#content.classList.toggle("w6a8-outdated", Boolean(result.outdated));
    this.#content.replaceChildren(...parts);
  }

  remove() {
    this.#observer.disconnect();
    this.node.removeWidget(this.widget);
    this.#resize();
  }

  #fit() {
    if (!this.#content.offsetHeight) return;
    this.#height = this.#content.offsetHeight + 2 * MARGIN;
    this.#resize();
  }

  // The node takes the height that its result needs, and gives it back afterwards.
  #resize() {
    const { node } = this;
    const boxes = node.widgets.filter((widget) => widget.type === "customtext").length;
    const ownHeight = node.size[1] - this.#grownBy;
    this.#grownBy = Math.max(node.computeSize()[1] + boxes * TEXT_ROOM - ownHeight, 0);
    node.setSize([node.size[0], ownHeight + this.#grownBy]);
    node.setDirtyCanvas(true, true);
  }
}

function passToCanvas(event) {
  event.preventDefault();
  event.stopPropagation();
  app.canvas.canvas.dispatchEvent(new WheelEvent("wheel", event));
}

// Some causes are told only once, so silence in a later run does not show that one is gone.
const laterWarning = ({ text, earlier }) => (earlier ? note(`In an earlier run: ${text}`) : warning(text));

function partsOf({ output, notices, failure }) {
  const reports = (output?.w6a8 ?? []).map((report) => VIEWS[report.kind](report));
  const lines = [...(output?.text ?? []), ...(output?.advice ?? [])].map((line) => element("p", "w6a8-line", line));
  const failures = failure ? [element("p", "w6a8-warning w6a8-failure", failure)] : [];
  const own = output?.warnings ?? [];
  const later = (notices ?? []).filter(({ text }) => !own.includes(text)).map(laterWarning);
  return [...failures, ...reports, ...lines, ...own.map(warning), ...later];
}

// Without a result, the box goes.
export function show(node, result) {
  const panel = panels.get(node);
  if (panel?.result === result) return;
  const parts = partsOf(result ?? {});
  if (!parts.length) {
    panel?.remove();
    panels.delete(node);
    return;
  }
  if (result.output?.w6a8 && node.size[0] < REPORT_WIDTH) node.setSize([REPORT_WIDTH, node.size[1]]);
  if (!panel) panels.set(node, new Panel(node));
  panels.get(node).fill(result, parts);
}
