// The report of Inspect. ops/reports/charts.py groups the layers of a saved report in the same way.
import {
  bars,
  duration,
  element,
  heading,
  layerBars,
  note,
  percent,
  savedReport,
  section,
  size,
  warning,
} from "./parts.js";

const MOST_ROWS = 6;
const STANDS_OUT = 1.25; // times the median error of the layers in the same format

const total = (rows, key) => rows.reduce((sum, row) => sum + (row[key] ?? 0), 0);
const count = (layers) => `${layers} layer${layers === 1 ? "" : "s"}`;

// A text encoder's layers start with its name, which is worth showing only among several.
const ENCODER = /^(\w+)\.transformer\.(encoder\.|text_model\.encoder\.)?/;

function withShortNames(layers) {
  const several = new Set(layers.map(({ layer }) => layer.match(ENCODER)?.[1])).size > 1;
  return layers.map((row) => ({ ...row, layer: row.layer.replace(ENCODER, several ? "$1: " : "") }));
}

function toneOf(layers) {
  if (layers.every((layer) => layer.quantized)) return null;
  return layers.some((layer) => layer.quantized) ? "mixed" : "plain";
}

// The same layer of every block, such as blocks.*.ffn.0, from the largest sum of `key`.
function largestGroups(layers, key) {
  const groups = [...Map.groupBy(layers, (layer) => layer.layer.replace(/\.\d+\./, ".*."))];
  groups.sort(([, a], [, b]) => total(b, key) - total(a, key));
  const rest = groups.splice(MOST_ROWS).flatMap(([, members]) => members);
  groups.push(["other layers", rest]);
  return groups.map(([label, members]) => ({ label, value: total(members, key), tone: toneOf(members) }));
}

function shares(title, rows, format) {
  const whole = total(rows, "value");
  const withText = (row) => ({ ...row, text: `${format(row.value)}, ${Math.round((100 * row.value) / whole)}%` });
  return whole > 0 && section(title, layerBars(rows.filter((row) => row.value > 0).map(withText)));
}

function whereTheBytesAre({ layers, bytes }) {
  const rest = { label: "other tensors", value: bytes - total(layers, "bytes"), tone: "plain" };
  return shares("Where the bytes are (grey is not quantized)", [...largestGroups(layers, "bytes"), rest], size);
}

function whereTheTimeGoes({ layers, attention }) {
  const rows = largestGroups(layers, "seconds");
  if (!total(rows, "value")) return null;
  rows.push({ label: "attention", value: attention?.seconds ?? 0, tone: "plain" });
  return shares("Where the time of a pass goes (each part timed alone)", rows, duration);
}

function layerErrors(layers) {
  const measured = layers.filter((layer) => layer.error != null).sort((a, b) => b.error - a.error);
  if (!measured.length) {
    const packed = layers.some((layer) => layer.quantized);
    return packed && section("Error", note("Known only for layers that this pack quantized."));
  }
  const formats = Map.groupBy(measured, (layer) => `${layer.label}, ${layer.calibrated ? "output" : "weight"} error`);
  const typical = [];
  const outliers = [];
  for (const [label, members] of formats) {
    const median = members[Math.floor(members.length / 2)].error;
    typical.push({ label, value: median, text: `${percent(median)} in ${count(members.length)}` });
    outliers.push(...members.filter((layer) => layer.error > STANDS_OUT * median));
  }
  if (typical.length === 1 && !outliers.length) {
    return section("Error", element("p", "", `${typical[0].label}: ${typical[0].text}. None stands out.`));
  }
  const worst = outliers
    .sort((a, b) => b.error - a.error)
    .slice(0, MOST_ROWS)
    .map((layer) => ({ label: layer.layer, value: layer.error, text: percent(layer.error), tone: "alert" }));
  const title = worst.length ? `Median error, and the worst of ${count(outliers.length)} above it` : "Median error";
  return section(title, layerBars([...typical, ...worst]));
}

function ranking(rows) {
  if (!rows.length) return warning("Formats are ranked on the original model, and this one is quantized already.");
  return bars(
    rows.map(({ format, bits, error }) => ({
      label: `${format}, ${bits.toFixed(2)} bits`,
      value: error,
      text: percent(error),
      tone: format.includes("W6A8") ? null : "plain",
    })),
  );
}

const line = (text, isWarning) => text && (isWarning ? warning(text) : element("p", "", text));

function howItRuns({ backend, card, fusion, attention }) {
  return section(
    `How it has run on ${card.name} since it was loaded`,
    line(`Kernels: ${backend.text}.`),
    line(fusion?.text, Object.keys(fusion?.unfused ?? {}).length > 0),
    line(attention?.text),
  );
}

export function inspectView(given) {
  const report = { ...given, layers: withShortNames(given.layers) };
  const { backend, card, layers } = report;
  const quantized = layers.filter((layer) => layer.quantized).length;
  const share = Math.round((100 * report.bytes) / report.bytes_before);
  const sizes = bars([
    { label: "Before", value: report.bytes_before, text: size(report.bytes_before), tone: "plain" },
    { label: "Now", value: report.bytes, text: `${size(report.bytes)}, ${share}%` },
  ]);
  const failed = report.checks.filter((check) => !check.passed && check.name !== "fast kernels");
  return element(
    "article",
    "",
    heading(`${report.families.join(" + ") || report.source}: ${quantized} of ${layers.length} layers quantized`),
    report.name && note(report.name),
    // Without a card there is nothing faster to fall back from, and the advice says so.
    backend.slow &&
      (card.memory || "dequantized" in backend.ran) &&
      warning(`Running on a slow fallback (${backend.cause}).`),
    ...failed.map((check) => warning(`${check.name}: ${check.detail}`)),
    ...report.notes.map(note),
    section("Size as a file", quantized ? sizes : element("p", "", size(report.bytes))),
    whereTheBytesAre(report),
    whereTheTimeGoes(report),
    layerErrors(layers),
    report.loras?.length && section("LoRAs", ...report.loras.map((lora) => line(lora.text, lora.noisy))),
    report.ranking && section("Weight error by format", ranking(report.ranking)),
    howItRuns(report),
    section("Advice", element("p", "", report.recommendation)),
    savedReport(report.report_file),
  );
}
