// Shows what a W6A8 node reported inside the node.
import { app } from "../../scripts/app.js";
import { element } from "./parts.js";
import { compareView, inspectView } from "./views.js";

const VIEWS = { inspect: inspectView, compare: compareView };
const WIDGET = "w6a8_result";
const REPORT_WIDTH = 440;
const TEXT_ROOM = 40; // at its least height, a text box shows two lines
const MARGIN = 10; // what the frontend leaves around a DOM widget

function panelOf(node) {
  const existing = node.widgets?.find((widget) => widget.name === WIDGET);
  if (existing) return existing.element;
  const panel = element("div", "w6a8-panel", element("div", "w6a8-content"));
  let height = 0;
  const widget = node.addDOMWidget(WIDGET, "w6a8", panel, {
    getMinHeight: () => height,
    hideOnZoom: false,
    margin: MARGIN,
    serialize: false, // not an input of the prompt
  });
  widget.serialize = false; // and not a value of the saved workflow
  // Text wraps, so the height is known only once the browser has laid it out.
  new ResizeObserver(() => {
    const measured = panel.firstChild.offsetHeight;
    if (!measured) return;
    height = measured + 2 * MARGIN;
    requestAnimationFrame(() => {
      const boxes = node.widgets.filter((other) => other.type === "customtext").length;
      node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1] + boxes * TEXT_ROOM)]);
      node.setDirtyCanvas(true, true);
    });
  }).observe(panel.firstChild);
  return panel;
}

function show(node, output) {
  const reports = (output?.w6a8 ?? []).map((report) => VIEWS[report.kind](report));
  const lines = (output?.text ?? []).map((line) => element("p", "w6a8-line", line));
  if (!reports.length && !lines.length) return;
  if (reports.length) node.setSize([Math.max(node.size[0], REPORT_WIDTH), node.size[1]]);
  panelOf(node).firstChild.replaceChildren(...reports, ...lines);
}

app.registerExtension({
  name: "comfy-w6a8.results",

  init() {
    const href = new URL("w6a8.css", import.meta.url).href;
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },

  beforeRegisterNodeDef(nodeType, definition) {
    if (definition.category !== "W6A8") return;
    const earlier = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output, ...rest) {
      earlier?.call(this, output, ...rest);
      show(this, output);
    };
  },
});
