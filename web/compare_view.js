// The report of Compare.
import {
  bars,
  duration,
  element,
  fileUrl,
  heading,
  note,
  percent,
  savedReport,
  section,
  size,
  warning,
} from "./parts.js";

function pictures(paths) {
  const figures = Object.entries(paths).map(([side, path]) => {
    const href = fileUrl(path, "temp");
    const picture = Object.assign(element("img"), { src: href, alt: "Run again to see this picture" });
    const link = Object.assign(element("a", "", picture), { href, target: "_blank" });
    return element("figure", "", link, element("figcaption", "", side.toUpperCase()));
  });
  return element("div", "w6a8-pictures", ...figures);
}

// B among the references, and then case by case. Both lists share one grid and one scale.
function errors(report, caseTitle) {
  const row = (label, error, tone) => ({ label, value: error, text: percent(error), tone });
  const overall = [
    row("B", report.error),
    ...report.references.map(({ format, error }) => row(format, error, "plain")),
  ];
  overall.sort((a, b) => a.value - b.value);
  const cases = report.cases.map(({ label, error }) => row(label, error));
  const chart = bars([...overall, ...cases]);
  chart.children[3 * overall.length].before(element("h4", "", caseTitle));
  return section("Difference from A", chart, report.references_note && note(report.references_note));
}

export function compareView(report) {
  const pair = (title, key, format) => {
    const row = (label, value, tone) => ({ label, value, text: format(value), tone });
    return report.a[key] != null && section(title, bars([row("A", report.a[key], "plain"), row("B", report.b[key])]));
  };
  const isModel = report.source === "MODEL";
  const onCpu = report.device === "cpu" ? " on the CPU, where quantizing saves no time" : "";
  return element(
    "article",
    "",
    report.broken ? warning(report.verdict) : heading(report.verdict),
    report.error != null &&
      report.cosine != null &&
      element("p", "", `B differs from A by ${percent(report.error)}, cosine ${report.cosine.toFixed(5)}`),
    report.pictures && pictures(report.pictures),
    errors(report, isModel ? "B, by noise level" : "B, by prompt"),
    pair(`Time for a ${isModel ? "step" : "prompt"}${onCpu}`, "seconds", duration),
    pair("Weights in memory", "bytes", size),
    pair("Peak VRAM", "peak_bytes", size),
    savedReport(report.report_file),
  );
}
