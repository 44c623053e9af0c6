// The box at the foot of each of the pack's nodes. It fills the room that the node has, and a result never resizes it.
import { button, element } from "./parts.js";
import { openResults, resultView } from "./result_view.js";

const LEAST_HEIGHT = 12; // with the slack that the frontend leaves below the last widget, this is one line
const MARGIN = 4;
const TEXT_BOX_HEIGHT = 80;
// The width of a new node, and the height that it gets for its result.
const ROOM = { W6A8Inspect: [440, 620], W6A8Compare: [440, 620], W6A8Benchmark: [760, 520] };
const USUAL_ROOM = [360, 110];

const panels = new WeakMap();

class Panel {
  #shown = null;
  #window = element("div", "w6a8-window");
  #showAll = button("Show all", "w6a8-show-all", () => openResults([this.#shown]));
  #observer = new ResizeObserver(() => requestAnimationFrame(() => this.#offerTheRest()));

  constructor(node, control) {
    const buttons = element("div", "w6a8-buttons", this.#showAll, control);
    const box = element("div", "w6a8-panel", element("div", "w6a8-layout", this.#window, buttons));
    const widget = node.addDOMWidget("w6a8_result", "w6a8", box, {
      getMinHeight: () => LEAST_HEIGHT,
      hideInPanel: true,
      hideOnZoom: false,
      margin: MARGIN,
      serialize: false, // not an input of the prompt
    });
    widget.serialize = false; // and not a value of the saved workflow
    this.#showAll.hidden = true;
    this.#observer.observe(this.#window);
  }

  show(shown) {
    const before = this.#shown;
    this.#shown = shown;
    if (before?.result === shown?.result && before?.isFaded === shown?.isFaded) return;

    for (const old of this.#window.children) this.#observer.unobserve(old);
    this.#window.replaceChildren(...(shown ? [resultView(shown.result, shown.isFaded)] : []));
    for (const view of this.#window.children) this.#observer.observe(view);
    this.#offerTheRest();
  }

  #offerTheRest() {
    this.#showAll.hidden = true; // its own room may be all that is lacking
    const { scrollHeight, clientHeight, scrollWidth, clientWidth } = this.#window;
    this.#showAll.hidden = scrollHeight <= clientHeight + 1 && scrollWidth <= clientWidth + 1;
  }
}

// `control` is an element that shares the box. A saved node gets its saved size afterwards.
export function addPanel(node, control) {
  for (const widget of node.widgets ?? []) {
    if (widget.type === "customtext") widget.options.getMaxHeight = () => TEXT_BOX_HEIGHT;
  }
  panels.set(node, new Panel(node, control));

  const [width, room] = ROOM[node.comfyClass] ?? USUAL_ROOM;
  node.setSize([Math.max(node.size[0], width), node.computeSize()[1] + room]);
}

// `shown` is { title, result, isFaded }, or nothing.
export function showInPanel(node, shown) {
  panels.get(node)?.show(shown);
}
