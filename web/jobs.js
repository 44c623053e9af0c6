// Follows the server's jobs into the records of the tabs that queued them. It only listens, so it cannot stop a prompt.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { recordOf } from "./results.js";

const workflows = () => app.extensionManager.workflow;
const records = () => workflows().openWorkflows.map(recordOf);
const owners = (promptId) => records().filter((record) => promptId in record.jobs);
const fetchJson = async (route) => (await api.fetchApi(route)).json();

const ended = new Set(); // prompt ids, whose late events bring nothing new
const waiting = new Set(); // prompt ids, whose start this page will hear of
let lastQueued = null; // the tab

// A job names its workflow's id, which several tabs can have. So a tab takes its jobs as soon as it has queued them.
async function claim(workflow) {
  const query = new URLSearchParams({ status: "pending,in_progress", workflow_id: workflow.activeState.id });
  for (const { id } of (await fetchJson(`/jobs?${query}`)).jobs) {
    if (ended.has(id) || owners(id).length) continue;
    recordOf(workflow).queued(id);
    waiting.add(id);
  }
}

// For a job that starts before it is claimed, or that a script has queued.
function adopt(promptId, workflowId) {
  const { activeWorkflow, openWorkflows } = workflows();
  const tabs = [lastQueued, activeWorkflow, ...openWorkflows].filter((tab) => openWorkflows.includes(tab));
  const tab = tabs.find((tab) => tab.activeState?.id === workflowId);
  if (tab) recordOf(tab).queued(promptId);
}

function replay(record, promptId, { state, prompt, targets, notices, outputs, messages }) {
  record.running(promptId, prompt, targets);
  if (state === "ended") {
    record.started(promptId, messages.execution_cached?.nodes ?? []);
    for (const [id, output] of Object.entries(outputs)) record.recalled(promptId, id, output);
  }
  for (const { node, text, during } of notices) record.notice(promptId, node, text, during);
  const error = messages?.execution_error;
  if (error) record.failed(promptId, error.node_id, error.exception_message.trim());
}

// Takes in all that the server knows of a job. Its history has whatever the page has missed.
async function sync(promptId) {
  const job = await fetchJson(`/comfy_w6a8/jobs/${encodeURIComponent(promptId)}`);
  if (job.state === "waiting") return void waiting.add(promptId);
  waiting.delete(promptId);
  if (job.workflow_id && !owners(promptId).length) adopt(promptId, job.workflow_id);
  for (const record of owners(promptId)) {
    if (job.prompt) replay(record, promptId, job);
    if (job.state === "running") continue;
    record.ended(promptId);
    ended.add(promptId);
  }
}

const EVENTS = {
  execution_cached: (record, { prompt_id, nodes }) => record.started(prompt_id, nodes),
  executed: (record, { prompt_id, display_node, node, output }) =>
    record.executed(prompt_id, display_node ?? node, output),
  "comfy_w6a8.notice": (record, { prompt_id, node, text, during }) => record.notice(prompt_id, node, text, during),
};

async function hear(name, detail) {
  const promptId = detail.prompt_id;
  const following = () => owners(promptId).filter((record) => record.jobs[promptId].prompt);
  if (!promptId || ended.has(promptId)) return;
  if (!following().length) await sync(promptId);
  for (const record of following()) EVENTS[name](record, detail);
}

async function syncAll() {
  for (const promptId of new Set(records().flatMap((record) => Object.keys(record.jobs)))) {
    if (!waiting.has(promptId)) await sync(promptId);
  }
}

// `changed` is called whenever a record may have changed. Returns a function that catches up with the server.
export function followJobs(changed) {
  let turn = Promise.resolve();
  const inTurn = (work) => {
    turn = turn
      .then(work)
      .then(changed)
      .catch((error) => console.warn("W6A8: a run's results could not be shown.", error));
  };

  api.addEventListener("promptQueueing", () => (lastQueued = workflows().activeWorkflow));
  api.addEventListener("promptQueued", () => {
    const workflow = lastQueued;
    if (workflow) inTurn(() => claim(workflow));
  });
  for (const name of Object.keys(EVENTS)) api.addEventListener(name, ({ detail }) => inTurn(() => hear(name, detail)));
  api.addEventListener("reconnected", () => waiting.clear());
  // The server sends its status when a job has reached its history, and to a page that connects.
  // An empty status means that the connection is lost.
  api.addEventListener("status", ({ detail }) => detail && inTurn(syncAll));
  return () => inTurn(syncAll);
}
