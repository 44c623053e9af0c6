// Small pieces of the views. Strings always become text nodes, so a layer name is never markup.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function size(bytes) {
  const [unit, scale] = bytes >= 1e9 ? ["GB", 1e9] : bytes >= 1e6 ? ["MB", 1e6] : ["kB", 1e3];
  return `${(bytes / scale).toFixed(2)} ${unit}`;
}

export const percent = (share) => (share == null ? "not a number" : `${(100 * share).toFixed(2)}%`);

export const section = (title, ...children) => element("section", "", element("h4", "", title), ...children);

export const warning = (text) => element("p", "w6a8-warning", `⚠ ${text}`);

// Rows of { label, value, text, plain }, as bars from zero. A plain bar is the one to compare against.
export function bars(rows) {
  const largest = Math.max(...rows.map((row) => row.value ?? 0));
  const cells = rows.flatMap(({ label, value, text, plain }) => {
    const bar = element("div", plain ? "w6a8-bar w6a8-plain" : "w6a8-bar");
    bar.style.width = `${largest ? (100 * (value ?? 0)) / largest : 0}%`;
    const name = Object.assign(element("span", "w6a8-name", label), { title: label });
    return [name, element("div", "", bar), element("span", "w6a8-number", text)];
  });
  return element("div", "w6a8-bars", ...cells);
}

const MOST_COLUMNS = 120;

// Items of { label, value, marked }, as columns from zero. Where they are many, a column is the worst of several.
export function columns(items, from, to) {
  const perColumn = Math.ceil(items.length / MOST_COLUMNS);
  const largest = Math.max(...items.map((item) => item.value));
  const plot = element("div", "w6a8-columns");
  for (let start = 0; start < items.length; start += perColumn) {
    const worst = items.slice(start, start + perColumn).reduce((a, b) => (b.value > a.value ? b : a));
    const column = element("div", worst.marked ? "w6a8-marked" : "");
    column.style.height = `${largest ? (100 * worst.value) / largest : 0}%`;
    column.title = `${worst.label}: ${percent(worst.value)}`;
    plot.append(column);
  }
  const ends = (className, ...labels) => element("div", className, ...labels.map((text) => element("span", "", text)));
  return element("div", "w6a8-chart", ends("w6a8-y", percent(largest), "0"), plot, ends("w6a8-x", from, to));
}
