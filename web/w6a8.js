// Follows each run, and shows what the W6A8 nodes reported in the workflow that was run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { show } from "./panel.js";
import { recordOf, recordOfJob, saveRecords } from "./results.js";

const workflows = () => app.extensionManager.workflow;

// Yields [execution id, node, whether it runs] for the pack's nodes, those inside subgraphs too.
function* packNodes(graph, prefix = "", enabled = true) {
  for (const node of graph.nodes) {
    const runs = enabled && node.mode === LiteGraph.ALWAYS;
    if (node.subgraph) yield* packNodes(node.subgraph, `${prefix}${node.id}:`, runs);
    else if (node.constructor.nodeData?.category === "W6A8") yield [`${prefix}${node.id}`, node, runs];
  }
}

function redraw() {
  const workflow = workflows().activeWorkflow;
  if (!workflow) return;
  const record = recordOf(workflow);
  const shown = new Map(); // the instances of a subgraph share their nodes
  for (const [id, node, runs] of packNodes(app.rootGraph)) {
    const belongs = runs && record.graphId === app.rootGraph.id && record.types[id] === node.type;
    shown.set(node, shown.get(node) ?? (belongs ? record.results[id] : undefined));
  }
  shown.forEach((result, node) => show(node, result));
}

// A short run can end before the server has answered with its id, so events wait for that answer.
let answered = Promise.resolve();

// Events name their job but not their workflow. Only the request that queues a job knows both.
function followJobs() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, prompt, options, ...rest) {
    const record = recordOf(workflows().activeWorkflow);
    record.begin(app.rootGraph.id, [...packNodes(app.rootGraph)]);
    const request = queuePrompt.call(this, number, prompt, options, ...rest);
    const noted = request.then(
      (answer) => record.queued(answer, Boolean(options?.partialExecutionTargets?.length)),
      (error) => record.refused(error.response?.node_errors),
    );
    answered = Promise.allSettled([answered, noted.then(redraw)]);
    return request;
  };
}

const EVENTS = {
  execution_cached: (record, { prompt_id, nodes }) => record.started(prompt_id, nodes),
  executed: (record, { display_node, node, output }) => record.executed(display_node ?? node, output),
  "comfy_w6a8.notice": (record, { node, text, during }) => record.notice(node, text, during),
  execution_success: (record, { prompt_id }) => record.ended(prompt_id),
  execution_interrupted: (record, { prompt_id }) => record.ended(prompt_id),
  execution_error(record, { prompt_id, node_id, exception_message }) {
    record.failed(node_id, exception_message.trim());
    record.ended(prompt_id);
  },
};

app.registerExtension({
  name: "comfy-w6a8.results",

  init() {
    const href = new URL("w6a8.css", import.meta.url).href;
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },

  setup() {
    followJobs();
    for (const [name, apply] of Object.entries(EVENTS)) {
      api.addEventListener(name, async ({ detail }) => {
        await answered;
        const record = recordOfJob(workflows().openWorkflows, detail.prompt_id);
        if (!record) return; // its tab is closed, or another page queued it
        apply(record, detail);
        redraw();
      });
    }
    api.addEventListener("graphChanged", redraw);
    // A tab switch, an undo and a reload all end by opening a workflow.
    workflows().$onAction(({ name, after }) => name === "openWorkflow" && after(() => void setTimeout(redraw)), true);
    window.addEventListener("pagehide", () => saveRecords(workflows().openWorkflows));
  },

  afterConfigureGraph() {
    setTimeout(redraw);
  },
});
