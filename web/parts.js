// Small pieces of the views. Strings always become text nodes, so a layer name is never markup.
import { api } from "../../scripts/api.js";

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, className, onClick) {
  const made = Object.assign(element("button", `w6a8-button ${className}`, label), { type: "button" });
  made.addEventListener("click", onClick);
  return made;
}

export function size(bytes) {
  const [unit, scale] = bytes >= 1e9 ? ["GB", 1e9] : bytes >= 1e6 ? ["MB", 1e6] : ["kB", 1e3];
  return `${(bytes / scale).toFixed(2)} ${unit}`;
}

export const duration = (seconds) => (seconds >= 1 ? `${seconds.toFixed(2)} s` : `${(1e3 * seconds).toFixed(1)} ms`);

export const percent = (share) => (share == null ? "not a number" : `${(100 * share).toFixed(2)}%`);

export const heading = (text) => element("h3", "", text);

export const note = (text) => element("p", "w6a8-note", text);

export const warning = (text) => element("p", "w6a8-warning", `⚠ ${text}`);

export const section = (title, ...children) => element("section", "", element("h4", "", title), ...children);

// `path` is inside ComfyUI's "output" or "temp" folder.
export function fileUrl(path, type) {
  const folders = path.split("/");
  return api.apiURL(`/view?${new URLSearchParams({ filename: folders.pop(), subfolder: folders.join("/"), type })}`);
}

export function savedReport(path) {
  if (!path) return null;
  const link = Object.assign(element("a", "", path), {
    href: fileUrl(path, "output"),
    download: path.split("/").pop(),
  });
  return element("p", "", "Saved as ", link);
}

// Rows of { label, value, text, tone }, as bars from zero on one scale. The tones are "plain", "mixed" and "alert".
export function bars(rows) {
  const full = Math.max(...rows.map((row) => row.value ?? 0));
  const cells = rows.flatMap(({ label, value, text, tone }) => {
    const bar = element("div", tone ? `w6a8-bar w6a8-${tone}` : "w6a8-bar");
    bar.style.width = `${full ? (100 * (value ?? 0)) / full : 0}%`;
    const name = Object.assign(element("span", "w6a8-name", element("bdi", "", label)), { title: label });
    return [name, element("div", "", bar), element("span", "w6a8-number", text)];
  });
  return element("div", "w6a8-bars", ...cells);
}

// Layer names differ at their ends, so a long one loses its start.
export function layerBars(rows) {
  const chart = bars(rows);
  chart.classList.add("w6a8-layers");
  return chart;
}
