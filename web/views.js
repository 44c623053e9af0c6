// The reports of Inspect and Compare.
import { bars, columns, element, percent, section, size, warning } from "./parts.js";

const WORST = 3;

const heading = (text) => element("h3", "", text);
const note = (text) => element("p", "w6a8-note", text);

function layerErrors(report) {
  const measured = report.layers.filter((layer) => layer.error != null);
  if (!measured.length) {
    const packed = report.layers.some((layer) => layer.quantized);
    return packed && section("Error by layer", note("Known only for layers that were quantized in this graph."));
  }
  const worst = [...measured].sort((a, b) => b.error - a.error).slice(0, WORST);
  const items = measured.map((layer) => ({ label: layer.layer, value: layer.error, marked: worst.includes(layer) }));
  const named = worst.flatMap((layer) => [
    element("span", "w6a8-worst", layer.layer.replace(/^(\w+)\.transformer\./, "$1: ")),
    element("span", "w6a8-number", percent(layer.error)),
  ]);
  const chart = columns(items, "first layer", "last layer");
  return section(`Error by layer, and the ${worst.length} worst`, chart, element("div", "w6a8-list", ...named));
}

export function inspectView(report) {
  const { backend, card } = report;
  const quantized = report.layers.filter((layer) => layer.quantized).length;
  const share = Math.round((100 * report.bytes) / report.bytes_before);
  const sizes = bars([
    { label: "Before", value: report.bytes_before, text: size(report.bytes_before), plain: true },
    { label: "Now", value: report.bytes, text: `${size(report.bytes)} (${share}%)` },
  ]);
  const failed = report.checks.filter((check) => !check.passed && check.name !== "fast kernels");
  const ranking = report.ranking?.map((row) => ({
    label: `${row.format}, ${row.bits.toFixed(2)} bits`,
    value: row.error,
    text: percent(row.error),
    plain: !row.format.includes("W6A8"),
  }));
  return element(
    "article",
    "",
    heading(`${report.families.join(" + ") || report.source}: ${quantized} of ${report.layers.length} Linear layers quantized`),
    backend.slow && warning(`Running on a slow fallback (${backend.cause}).`),
    ...failed.map((check) => warning(`${check.name}: ${check.detail}`)),
    section("Size", sizes),
    layerErrors(report),
    ranking && section("Weight error by format", bars(ranking)),
    section(`Backend on ${card.name}`, element("p", "", backend.text)),
    section("Advice", element("p", "", report.recommendation)),
    report.report_file && note(`Saved as ${report.report_file}`),
  );
}

export function compareView(report) {
  const pair = (title, key, text) =>
    report.a[key] != null &&
    section(
      title,
      bars(["a", "b"].map((side) => {
        const value = report[side][key];
        return { label: side.toUpperCase(), value, text: text(value), plain: side === "a" };
      })),
    );
  const isModel = report.source === "MODEL";
  const cases = report.cases.map(({ label, error }) => ({ label, value: error, text: percent(error) }));
  return element(
    "article",
    "",
    report.error == null || report.cosine == null
      ? warning(report.summary)
      : heading(`B differs from A by ${percent(report.error)}, cosine ${report.cosine.toFixed(5)}`),
    section(isModel ? "Error by noise level" : "Error by prompt", bars(cases)),
    pair(isModel ? "Time for a step" : "Time for a prompt", "seconds", (seconds) => `${(1e3 * seconds).toFixed(1)} ms`),
    pair("Weights", "bytes", size),
    pair("Peak VRAM", "peak_bytes", size),
  );
}
