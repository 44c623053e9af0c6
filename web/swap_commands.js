// The two commands that swap a workflow's loaders, and what they tell the user.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { KINDS } from "./loader_kinds.js";
import { places } from "./places.js";
import { applySwaps } from "./swap_graph.js";
import { plansToPack, plansToStock, swappableKind } from "./swap_plan.js";

const TOAST_MILLISECONDS = 10_000;

const isOurLoader = (node) => KINDS.some((kind) => kind.ours === node.type);
const nameOf = (node) => `${node.title} #${node.id}${node.graph === app.rootGraph ? "" : ` in “${node.graph.name}”`}`;

async function fileWarning({ folder, name }) {
  const answer = await api.fetchApi(`/comfy_w6a8/stock_support?${new URLSearchParams({ folder, name })}`);
  const { problem } = await answer.json();
  return problem && `${name} ${problem}.`;
}

// What is only good news goes by itself. The rest stays until it is closed.
async function swap(plans, target) {
  const swaps = plans.filter((plan) => !plan.reason);
  const done = swaps.map(({ node }) => `Swapped ${nameOf(node)}.`);
  const warnings = [
    ...plans.filter((plan) => plan.reason).map(({ node, reason }) => `Left ${nameOf(node)}: ${reason}.`),
    ...swaps.filter(({ lost }) => lost.length).map(({ node, lost }) => `${nameOf(node)} loses ${lost.join(", ")}.`),
  ];
  if (swaps.length) await applySwaps(swaps);
  warnings.push(...new Set((await Promise.all(swaps.flatMap(({ files }) => files).map(fileWarning))).filter(Boolean)));

  const count = swaps.length === 1 ? "1 loader" : `${swaps.length} loaders`;
  app.extensionManager.toast.add({
    severity: warnings.length ? "warn" : swaps.length ? "success" : "info",
    summary: swaps.length ? `Swapped ${count} to ${target}` : `No loader to swap to ${target}`,
    detail: [...done, ...warnings, ...(swaps.length ? ["One undo takes it back."] : [])].join("\n"),
    life: warnings.length ? undefined : TOAST_MILLISECONDS,
  });
}

const TO_PACK = {
  id: "comfy-w6a8.UseW6A8Loaders",
  label: "Use W6A8 loaders",
  function: () => swap(plansToPack(), "W6A8"),
};
const TO_STOCK = {
  id: "comfy-w6a8.UseStockLoaders",
  label: "Use stock loaders",
  function: () => swap(plansToStock(), "stock"),
};

app.registerExtension({
  name: "comfy-w6a8.swap",
  commands: [TO_PACK, TO_STOCK],
  menuCommands: [{ path: ["Edit"], commands: [TO_PACK.id, TO_STOCK.id] }],

  // On a loader, and on the node of a subgraph that holds one.
  getNodeMenuItems(node) {
    const nodes = node.subgraph ? [...places(node.subgraph)].map((place) => place.node) : [node];
    const commands = [nodes.some(swappableKind) && TO_PACK, nodes.some(isOurLoader) && TO_STOCK].filter(Boolean);
    return commands.map(({ id, label }) => ({
      content: label,
      callback: () => app.extensionManager.command.execute(id),
    }));
  },
});
