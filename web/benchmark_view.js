// The report of Benchmark.
import { button, element, note, section, warning } from "./parts.js";

function table(titles, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", ...rows.map((cells) => row("td", cells)));
  return element("table", "w6a8-table", element("thead", "", row("th", titles)), body);
}

function times({ formats, rows, dense, missing }) {
  const timed = formats.filter((format) => rows.some((row) => format in row.milliseconds));
  const cells = ({ title, tokens, k, n, milliseconds, speed_up, difference, kernels }) => [
    Object.assign(element("span", "", title), { title: `${tokens} tokens, ${k} to ${n ?? k}` }),
    ...timed.map((format) => (format in milliseconds ? String(Number(milliseconds[format].toPrecision(3))) : "-")),
    speed_up == null ? "-" : `${speed_up.toFixed(2)}×`,
    difference == null ? "-" : `${(100 * difference).toFixed(1)}%`,
    kernels.join(", ") || "-",
  ];
  return section(
    "Median milliseconds, on random weights",
    table(["Work", ...timed, "Speed-up", "Difference", "Kernel"], rows.map(cells)),
    note(`Speed-up and difference are the pack's against ${dense}.`),
    ...Object.entries(missing).map(([format, why]) => note(`No time for ${format}: ${why}`)),
  );
}

function check({ title, passed, failed }) {
  const failures = Object.entries(failed).map(([kernel, why]) => warning(`${title}: ${kernel} failed: ${why}`));
  if (passed.length) return [...failures, element("p", "", `${title}: ${passed.join(", ")} passed.`)];
  return failures.length ? failures : [note(`${title}: only the reference runs here.`)];
}

// navigator.clipboard is missing where ComfyUI is reached over the network without HTTPS.
function copyButton(text) {
  const copy = button("Copy as Markdown", "w6a8-copy", () => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopPropagation(); // or the editor copies the selected nodes
    };
    window.addEventListener("copy", fill, { capture: true });
    copy.textContent = document.execCommand("copy") ? "Copied" : "The browser refused to copy";
    window.removeEventListener("copy", fill, { capture: true });
  });
  return copy;
}

export function benchmarkView(report) {
  return element(
    "article",
    "",
    ...report.warnings.map(warning),
    element("p", "", copyButton(report.markdown)),
    times(report),
    section("Self-check", ...report.checks.flatMap(check)),
    section("This machine", ...report.machine.map(note)),
  );
}
