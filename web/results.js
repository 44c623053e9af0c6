// What the pack's nodes reported, for each open workflow. It outlives a reload, and stays out of saved workflows.

const STORAGE_KEY = "comfy-w6a8.results";

class Record {
  graphId = null;
  types = {}; // execution id -> node type
  jobs = {}; // prompt id -> { partial }
  results = {}; // execution id -> { output, notices, failure, outdated }. A change makes a new object.

  begin(graphId, nodes) {
    const types = Object.fromEntries(nodes.map(([id, node]) => [id, node.type]));
    this.#drop((id) => graphId !== this.graphId || types[id] !== this.types[id] || this.results[id].failure);
    Object.assign(this, { graphId, types });
  }

  queued({ prompt_id, node_errors }, partial) {
    this.jobs[prompt_id] = { partial };
    this.refused(node_errors);
  }

  refused(nodeErrors) {
    for (const [id, { errors }] of Object.entries(nodeErrors ?? {})) {
      this.failed(id, errors.map(({ message, details }) => `${message}: ${details}`).join("\n"));
    }
  }

  // Only what ComfyUI has cached still holds. The rest is replaced during the run, or dropped at its end.
  started(promptId, cached) {
    if (this.jobs[promptId].partial) return;
    for (const [id, result] of Object.entries(this.results)) {
      const aged = (notice) => ({ ...notice, earlier: notice.earlier || !cached.includes(notice.during) });
      if (!cached.includes(id)) this.results[id] = { ...result, notices: [], outdated: !result.failure };
      else if (result.notices?.length) this.results[id] = { ...result, notices: result.notices.map(aged) };
    }
  }

  ended(promptId) {
    delete this.jobs[promptId];
    this.#drop((id) => this.results[id].outdated);
  }

  executed(id, output) {
    if (id in this.types) this.results[id] = { output, notices: this.results[id]?.notices };
  }

  // A warning about the model of node `id`, which arose while the node `during` ran.
  notice(id, text, during) {
    const { notices = [], ...result } = this.results[id] ?? {};
    const others = notices.filter((notice) => notice.text !== text);
    if (id in this.types) this.results[id] = { ...result, notices: [...others, { text, during }] };
  }

  failed(id, failure) {
    if (id in this.types) this.results[id] = { failure };
  }

  #drop(isGone) {
    for (const id of Object.keys(this.results).filter(isGone)) delete this.results[id];
  }
}

// By the tab, not by its name or id: a tab can be renamed, and two tabs opened from one file have the same id.
const records = new WeakMap();
const beforeReload = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};

export function recordOf(workflow) {
  if (!records.has(workflow)) {
    records.set(workflow, Object.assign(new Record(), beforeReload[workflow.path]));
    delete beforeReload[workflow.path];
  }
  return records.get(workflow);
}

export const recordOfJob = (workflows, promptId) => workflows.map(recordOf).find((record) => promptId in record.jobs);

export function saveRecords(workflows) {
  const byPath = Object.fromEntries(workflows.map((workflow) => [workflow.path, recordOf(workflow)]));
  sessionStorage.removeItem(STORAGE_KEY); // if the new ones do not fit, older ones must not come back
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(byPath));
}
