// Gives the pack's nodes their result boxes, and shows in them what the runs of the open workflow reported.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { addChipLayer, showChips } from "./chips.js";
import { foldAdvancedInputs } from "./folding.js";
import { isUnchanged } from "./freshness.js";
import { followJobs } from "./jobs.js";
import { addPanel, showInPanel } from "./panel.js";
import { isPackNode, places } from "./places.js";
import { copyRecord, recordOf, saveRecords } from "./results.js";
import { fillPrefixWhenQueued, listNewFiles, noteDeletedFiles, SAVE } from "./saved_files.js";

const workflows = () => app.extensionManager.workflow;

function shownAt(place, record) {
  const result = record.results[place.id];
  if (!place.runs || result?.prompt[place.id].class_type !== place.node.comfyClass) return null;
  return { title: place.node.title, result, isFaded: Boolean(result.outdated) || !isUnchanged(place, result.prompt) };
}

function redraw() {
  const workflow = workflows().activeWorkflow;
  if (!workflow) return;
  const record = recordOf(workflow);
  const inPanels = new Map(); // the uses of a subgraph share their nodes
  const inChips = new Map();
  for (const place of places()) {
    if (!isPackNode(place.node)) continue;
    const shown = shownAt(place, record);
    inPanels.set(place.node, inPanels.get(place.node) ?? shown);
    for (let { host } = place; host && shown; host = host.host) {
      inChips.set(host.node, [...(inChips.get(host.node) ?? []), shown]);
    }
  }
  inPanels.forEach((shown, node) => showInPanel(node, shown));
  showChips(inChips);
}

async function checkSavedFiles() {
  const workflow = workflows().activeWorkflow;
  if (workflow) await noteDeletedFiles(recordOf(workflow));
  redraw();
}

app.registerExtension({
  name: "comfy-w6a8.results",

  init() {
    const href = new URL("w6a8.css", import.meta.url).href;
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },

  nodeCreated(node) {
    if (!isPackNode(node)) return;
    addPanel(node, foldAdvancedInputs(node));
    if (node.comfyClass === SAVE) fillPrefixWhenQueued(node);
  },

  setup() {
    addChipLayer();
    const catchUp = followJobs(() => {
      redraw();
      listNewFiles(workflows().openWorkflows.map(recordOf));
    });
    api.addEventListener("graphChanged", redraw);
    workflows().$onAction(({ name, args, after }) => {
      if (name === "saveAs") copyRecord(...args);
      // A tab switch, an undo and a reload all end by opening a workflow.
      if (name === "openWorkflow") after(() => void setTimeout(() => checkSavedFiles().then(catchUp)));
    }, true);
    window.addEventListener("focus", checkSavedFiles); // files are deleted in another window
    window.addEventListener("pagehide", () => saveRecords(workflows().openWorkflows));
  },

  afterConfigureGraph() {
    setTimeout(redraw);
  },

  refreshComboInNodes() {
    checkSavedFiles();
  },
});
