// Save's side in the page: the variables in its prefix, and keeping the lists and the node true to the disk.
import { app } from "../../scripts/app.js";
import { fileUrl } from "./parts.js";

export const SAVE = "W6A8Save";

const listed = new Set(); // the saved files that the loaders' lists have been refreshed for

// The server fills in dates and times, so that their change alone does not save gigabytes again.
export function fillPrefixWhenQueued(node) {
  const widget = node.widgets.find(({ name }) => name === "filename_prefix");
  const fill = (variable) =>
    /^%(?!date:).+\./.test(variable) ? window.comfyAPI.utils.applyTextReplacements(app, variable) : variable;
  widget.serializeValue = () => String(widget.value).replace(/%[^%]+%/g, fill);
}

const savesIn = (record) =>
  Object.entries(record.results).filter(([id, { prompt, output }]) => output && prompt[id].class_type === SAVE);

export async function listNewFiles(records) {
  const saved = records.flatMap(savesIn).flatMap(([, { output, deleted }]) => (deleted ? [] : output.text));
  const fresh = saved.filter((path) => !listed.has(path));
  fresh.forEach((path) => listed.add(path));
  if (fresh.length) await app.refreshComboInNodes();
}

async function isGone(path) {
  const answer = await fetch(fileUrl(path, "output"), { method: "HEAD", cache: "no-store" }).catch(() => null);
  return answer?.status === 404; // a server that is down says nothing about the file
}

export async function noteDeletedFiles(record) {
  for (const [id, result] of savesIn(record)) {
    const gone = await Promise.all(result.output.text.map(isGone));
    const deleted = result.output.text.filter((_, index) => gone[index]);
    if (record.results[id] !== result || deleted.length === (result.deleted?.length ?? 0)) continue;
    record.amend(id, { deleted: deleted.length ? deleted : undefined });
    if (deleted.filter((path) => listed.delete(path)).length) await app.refreshComboInNodes();
  }
}
