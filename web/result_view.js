// A node's result as elements, and the window that shows results whole.
import { benchmarkView } from "./benchmark_view.js";
import { compareView } from "./compare_view.js";
import { inspectView } from "./inspect_view.js";
import { button, element, note, warning } from "./parts.js";

const VIEWS = { inspect: inspectView, compare: compareView, benchmark: benchmarkView };

// Some causes are told only once, so silence in a later run does not show that one is gone.
const laterWarning = ({ text, earlier }) => (earlier ? note(`In an earlier run: ${text}`) : warning(text));

// Save's lines are its files, each with its advice.
function lines({ output, deleted = [] }) {
  const text = output?.text ?? [];
  const advice = (output?.advice ?? []).filter((_, index) => !deleted.includes(text[index]));
  const kept = [...text.filter((line) => !deleted.includes(line)), ...advice];
  return kept.map((line) => element("p", "w6a8-line", line));
}

// Warnings come first, because a small node shows only the first line.
export function resultView(result, isFaded) {
  const { output, notices = [], failure, deleted = [] } = result;
  const own = output?.warnings ?? [];
  const later = notices.filter(({ text }) => !own.includes(text));
  const view = element(
    "div",
    "w6a8-content",
    failure && element("p", "w6a8-warning w6a8-failure", failure),
    ...deleted.map((path) => warning(`${path} has been deleted or moved. Run again to save it anew.`)),
    ...own.map(warning),
    ...later.filter(({ earlier }) => !earlier).map(laterWarning),
    ...(output?.w6a8 ?? []).map((report) => VIEWS[report.kind](report)),
    ...lines(result),
    ...later.filter(({ earlier }) => earlier).map(laterWarning),
  );
  view.classList.toggle("w6a8-outdated", isFaded);
  return view;
}

// Each of `shown` is { title, result, isFaded }.
export function openResults(shown) {
  const entries = shown.map(({ title, result, isFaded }) =>
    element(
      "div",
      "w6a8-entry",
      element("h2", "", title),
      isFaded && note("From an earlier run, with other inputs."),
      resultView(result, false),
    ),
  );
  const body = element(
    "div",
    "",
    button("Close", "w6a8-close", () => dialog.close()),
    ...entries,
  );
  const dialog = element("dialog", "w6a8-dialog", body);
  dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close()); // on the backdrop
  dialog.addEventListener("keydown", (event) => event.stopPropagation()); // Delete must not reach the selected nodes
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
