"""ComfyUI's editor in a browser tab, and what a user does in it."""

import os
from urllib.parse import quote

_BUILD = """(nodes) => {
    const made = {};
    for (const [index, [name, [type, inputs]]] of Object.entries(nodes).entries()) {
        const node = (made[name] = LiteGraph.createNode(type, name));
        node.pos = [40 + 430 * index - 30 * (index > 0), 60];
        app.graph.add(node);
        for (const [input, value] of Object.entries(inputs)) {
            if (Array.isArray(value)) made[value[0]].connect(value[1], node, input);
            else node.widgets.find((widget) => widget.name === input).value = value;
        }
    }
    app.canvas.ds.scale = 1;
    app.canvas.ds.offset = [40, 60];
}"""
_QUEUE = """async () => {
    const ends = ["execution_success", "execution_error"];
    window.ended = new Promise((done) => ends.forEach((end) => app.api.addEventListener(end, done, { once: true })));
    await app.queuePrompt(0);
}"""
_ALL_JOBS_READ = """async () => {
    const { recordOf } = await import("/extensions/comfy-w6a8/results.js");
    const isBusy = (tab) => Object.values(recordOf(tab).jobs).some((job) => job.prompt);
    while (app.extensionManager.workflow.openWorkflows.some(isBusy)) await new Promise((done) => setTimeout(done, 50));
}"""
# In graph units.
_OVERLAPS = """() => {
    const boxes = app.graph.nodes.map((node) => {
        const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
        const [x, y, width, height] = node.getBounding();
        const bottom = y + (drawn?.offsetHeight ?? height);
        return { title: node.title, x, y, right: x + (drawn?.offsetWidth ?? width), bottom };
    });
    const meet = (a, b) => a.x < b.right && b.x < a.right && a.y < b.bottom && b.y < a.bottom;
    return boxes.flatMap((a, i) => boxes.slice(i + 1).filter((b) => meet(a, b)).map((b) => [a.title, b.title]));
}"""


class Editor:
    def __init__(self, page, url):
        self.page, self.url, self.js = page, url, page.evaluate

    def visit(self):
        self.page.goto(self.url)
        self.page.wait_for_function("!!window.app?.extensionManager?.workflow.activeWorkflow")
        self.page.locator("#splash-loader").wait_for(state="hidden")

    def look(self, vue=False, theme="dark"):
        for setting in {"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme}.items():
            self.js("([name, value]) => app.extensionManager.setting.set(name, value)", setting)

    def command(self, name):
        self.js("(name) => app.extensionManager.command.execute(name)", name)

    def open(self, workflow, name):
        """As the template browser does."""
        self.js(
            "async ([graph, name]) => { await app.loadGraphData(graph, true, true, name, {openSource: 'template'}) }",
            [workflow, name],
        )

    def fetch_template(self, file):
        return self.page.request.get(f"{self.url}/api/workflow_templates/comfy-w6a8/{quote(file)}")

    def build(self, **nodes):
        """A new tab with `title=(node id, inputs)`, numbered from 1. Returns the name of the tab."""
        self.command("Comfy.NewBlankWorkflow")
        self.js(_BUILD, nodes)
        self.commit()
        return self.js("app.extensionManager.workflow.activeWorkflow.filename")

    def commit(self):
        """The editor notes a change, for undo and reload, when the mouse button goes up."""
        self.js("window.dispatchEvent(new MouseEvent('mouseup'))")

    def switch_to(self, tab):
        self.page.locator(".workflow-tabs").get_by_text(tab, exact=True).click()
        self.page.wait_for_function("(tab) => app.extensionManager.workflow.activeWorkflow.filename == tab", arg=tab)

    def close_other_tabs(self):
        self.js("""async () => { const store = app.extensionManager.workflow;
            for (const tab of [...store.openWorkflows]) if (!store.isActive(tab)) await store.closeWorkflow(tab) }""")

    def close_messages(self):
        self.js("() => { const { toast } = app.extensionManager; (toast.removeAll ?? toast.dismissAll)() }")

    def on_node(self, title, script):
        """The value of a JavaScript expression about `node`."""
        return self.js(f"(title) => ((node) => {script})(app.graph.nodes.find((n) => n.title == title))", title)

    def set(self, title, **values):
        self.js(
            """([title, values]) => app.graph.nodes.find((n) => n.title == title).widgets.forEach((widget) => {
                if (widget.name in values) widget.value = values[widget.name] })""",
            [title, values],
        )
        self.commit()

    def queue(self):
        self.js(_QUEUE)

    def wait(self):
        """Until the run has ended, and the page has read its history."""
        self.js("window.ended.then(() => {})")
        self.js(_ALL_JOBS_READ)

    def run(self):
        self.queue()
        self.wait()

    def settle(self):
        self.js("async () => { for (let frame = 0; frame < 4; frame++) await new Promise(requestAnimationFrame) }")

    def shown(self, selector=".w6a8-panel", text=None):
        return self.page.locator(f"{selector}:visible", has_text=text)

    def prompt(self):
        """As it would be queued, without the notes that the server ignores."""
        queued = self.js("async () => (await app.graphToPrompt()).output")
        return {key: {name: part for name, part in node.items() if name != "_meta"} for key, node in queued.items()}

    def on_screen(self, title, x, y):
        """A point of a node, measured from the top left corner of its body."""
        return self.on_node(title, f"app.canvasPosToClientPos([node.pos[0] + {x}, node.pos[1] + {y}])")

    def to_subgraph(self, *titles):
        """Returns the title of the subgraph's node."""
        title = self.js(
            """(titles) => {
                const nodes = app.graph.nodes.filter((node) => titles.includes(node.title));
                return app.graph.convertToSubgraph(new Set(nodes)).node.title;
            }""",
            titles,
        )
        self.commit()
        return title

    def enter_subgraph(self):
        self.js("""() => { const node = app.canvas.graph.nodes.find((node) => node.subgraph);
            app.canvas.openSubgraph(node.subgraph, node) }""")
        self.settle()

    def overlaps(self):
        self.settle()
        return self.js(_OVERLAPS)

    def screenshot(self, name):
        if folder := os.environ.get("W6A8_SCREENSHOTS"):
            self.page.wait_for_timeout(800)
            self.page.screenshot(path=f"{folder}/{name}.png")
