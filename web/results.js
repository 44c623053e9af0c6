// What the pack's nodes reported, for each open workflow. It outlives a reload, and stays out of saved workflows.

const STORAGE_KEY = "comfy-w6a8.records";

// The part of a prompt that these nodes need.
function upstream(prompt, ids) {
  const found = new Set(ids);
  for (const id of found) {
    for (const value of Object.values(prompt[id]?.inputs ?? {})) if (Array.isArray(value)) found.add(value[0]);
  }
  return Object.fromEntries([...found].filter((id) => id in prompt).map((id) => [id, prompt[id]]));
}

class Record {
  jobs = {}; // prompt id -> { prompt, isStarted, heard }, until the job has ended. It has no prompt while it waits.
  results = {}; // execution id -> { prompt, output, notices, failure, outdated, deleted }. A change makes a new object.

  queued(promptId) {
    this.jobs[promptId] ??= {};
  }

  running(promptId, prompt, targets) {
    this.jobs[promptId] = { heard: [], ...this.jobs[promptId], prompt: upstream(prompt, targets) };
  }

  // Of the nodes that the job needs, only what ComfyUI has cached still holds.
  // The rest is replaced, or dropped at the end.
  started(promptId, cached) {
    const job = this.jobs[promptId];
    if (job.isStarted) return;
    job.isStarted = true;
    const aged = (notice) => ({ ...notice, earlier: notice.earlier || !cached.includes(notice.during) });
    for (const [id, result] of Object.entries(this.results)) {
      if (!(id in job.prompt)) continue;
      if (result.failure) delete this.results[id];
      else if (!cached.includes(id)) this.amend(id, { notices: [], outdated: true });
      else this.amend(id, { notices: result.notices?.map(aged) });
    }
  }

  ended(promptId) {
    delete this.jobs[promptId];
    for (const [id, result] of Object.entries(this.results)) if (result.outdated) delete this.results[id];
  }

  // The history has a node's first output. Calibrate sends newer ones while the sampler runs.
  recalled(promptId, id, output) {
    if (!this.jobs[promptId].heard.includes(id)) this.executed(promptId, id, output);
  }

  executed(promptId, id, output) {
    this.jobs[promptId].heard.push(id);
    this.#replace(promptId, id, { output, notices: this.results[id]?.notices });
  }

  // A warning about the model of node `id`, which arose while the node `during` ran.
  notice(promptId, id, text, during) {
    const { notices = [], outdated, output } = this.results[id] ?? {};
    const others = notices.filter((notice) => notice.text !== text);
    this.#replace(promptId, id, { output: outdated ? null : output, notices: [...others, { text, during }] });
  }

  failed(promptId, id, failure) {
    this.#replace(promptId, id, { failure });
  }

  amend(id, changes) {
    this.results[id] = { ...this.results[id], ...changes };
  }

  #replace(promptId, id, result) {
    const { prompt } = this.jobs[promptId];
    if (prompt[id]?.class_type.startsWith("W6A8")) this.results[id] = { ...result, prompt: upstream(prompt, [id]) };
  }
}

// By the tab, not by its name or id: a tab can be renamed, and two tabs opened from one file have the same id.
const records = new WeakMap();
const withoutTab = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {}; // by the path of a tab that is about to open

export function recordOf(workflow) {
  if (!records.has(workflow)) {
    records.set(workflow, Object.assign(new Record(), withoutTab[workflow.path]));
    delete withoutTab[workflow.path];
  }
  return records.get(workflow);
}

export function copyRecord(workflow, newPath) {
  withoutTab[newPath] = structuredClone(recordOf(workflow));
}

export function saveRecords(workflows) {
  const byPath = Object.fromEntries(workflows.map((workflow) => [workflow.path, recordOf(workflow)]));
  sessionStorage.removeItem(STORAGE_KEY); // if the new ones do not fit, older ones must not come back
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(byPath));
}
