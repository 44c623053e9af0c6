"""The examples and the web side, in headless Chromium against a real ComfyUI. Set W6A8_SCREENSHOTS to keep pictures."""

import json
import os
import shutil

import pytest
from live_server import serve
from support import needs_host

needs_host()
playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
if not CHROMIUM:
    pytest.skip("needs Chromium on the PATH", allow_module_level=True)

from host_support import small
from support import save

from benchmarks import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = {path.stem: json.loads(path.read_bytes()) for path in sorted((ROOT / "example_workflows").glob("*.json"))}
MARKUP = '<img src=x onerror="window.injected=1">'
PACK_VALUES = """() => Object.fromEntries(app.graph.nodes.filter((n) => n.type.startsWith("W6A8")).map((n) =>
    [n.id, n.widgets.filter((w) => w.serialize !== false).map((w) => [w.name, w.value])]))"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Small models with random weights stand under the names that the examples use."""
    base = tmp_path_factory.mktemp("comfyui")
    save(small("flux"), base / "models" / "diffusion_models" / "flux1-dev.safetensors")
    save(small("t5"), base / "models" / "text_encoders" / "t5xxl_fp16.safetensors")
    only_listed = "diffusion_models/flux1-dev_w6a8 text_encoders/clip_l vae/ae checkpoints/sd_xl_base_1.0"
    for name in f"{only_listed} loras/first_lora loras/second_lora".split():
        save({}, base / "models" / f"{name}.safetensors")
    with serve(base) as running:
        yield running


@pytest.fixture(scope="module")
def tab(server):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1500, "height": 820})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.request.post(
            f"{server.url}/settings", data={"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
        )
        page.goto(server.url)
        page.wait_for_function("!!window.LiteGraph?.registered_node_types.W6A8Save && !!window.app?.extensionManager")
        page.wait_for_function("app.graph.nodes.length > 0 || app.extensionManager.workflow.activeWorkflow")
        page.wait_for_timeout(1500)
        yield page
        browser.close()


@pytest.fixture
def page(tab):
    """Fails a test during which the page logs an error."""
    errors = []

    def logged(message):
        # A fresh ComfyUI asks for user files that do not exist yet.
        if message.type == "error" and "/userdata" not in message.location["url"]:
            errors.append(f"{message.text} ({message.location['url']})")

    def raised(error):
        errors.append(str(error))

    tab.on("console", logged)
    tab.on("pageerror", raised)
    yield tab
    tab.remove_listener("console", logged)
    tab.remove_listener("pageerror", raised)
    assert not errors


def open_workflow(page, workflow):
    page.evaluate("async (workflow) => { await app.loadGraphData(workflow); }", workflow)
    page.evaluate(
        "() => { app.canvas.ds.scale = 1; app.canvas.ds.offset = [40, 40]; app.canvas.setDirty(true, true); }"
    )


def configure(page, **settings):
    for name, value in settings.items():
        page.evaluate("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])


def screenshot(page, name):
    if folder := os.environ.get("W6A8_SCREENSHOTS"):
        page.wait_for_timeout(1200)
        page.screenshot(path=f"{folder}/{name}.png")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_whole_and_keeps_its_values(page, name):
    open_workflow(page, EXAMPLES[name])
    types = page.evaluate("app.graph.nodes.map((n) => n.type in LiteGraph.registered_node_types && n.type)")
    assert sorted(types) == sorted(node["type"] for node in EXAMPLES[name]["nodes"])
    values = page.evaluate(PACK_VALUES)
    for node in EXAMPLES[name]["nodes"]:
        if node["type"].startswith("W6A8"):
            assert [value for _, value in values[str(node["id"])]] == node["widgets_values"]
    page.evaluate("() => app.extensionManager.command.execute('Comfy.Canvas.FitView')")
    screenshot(page, name)


@pytest.mark.parametrize(("vue", "theme"), [(False, "dark"), (False, "light"), (True, "dark"), (True, "light")])
def test_a_run_draws_its_chart_and_the_workflow_still_saves(page, vue, theme):
    configure(page, **{"Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": theme})
    open_workflow(page, EXAMPLES["convert_and_save"])
    changed = {"group_size": "32", "effort": "fast", "keep": "txt_mod", "include": "img_in", "portable": True}
    page.evaluate(
        """(changed) => app.graph.nodes.find((n) => n.type == "W6A8QuantizeModel").widgets.forEach((w) => {
            w.value = changed[w.name] ?? w.value; })""",
        changed,
    )
    before = page.evaluate(PACK_VALUES)
    page.evaluate("() => app.queuePrompt(0)")
    playwright.expect(page.locator(".w6a8-columns > div:visible")).to_have_count(13, timeout=120_000)
    playwright.expect(page.locator(".w6a8-worst:visible")).to_have_count(3)
    playwright.expect(page.locator(".w6a8-line:visible", has_text="13 of 21 layers quantized")).to_have_count(1)
    page.wait_for_function(  # the node has grown around its report
        """[...document.querySelectorAll(".w6a8-panel")].every((p) => p.scrollHeight <= p.clientHeight + 1)""",
        timeout=5000,
    )
    screenshot(page, f"inspect_{theme}{'_vue' * vue}")
    open_workflow(page, page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize()))"))
    assert page.evaluate(PACK_VALUES) == before
    configure(page, **{"Comfy.VueNodes.Enabled": False, "Comfy.ColorPalette": "dark"})


def test_compare_draws_its_result_and_a_prompt_stays_text(page):
    workflow = json.loads(json.dumps(EXAMPLES["text_encoder"]).replace('"chroma"', '"stable_audio"'))
    next(node for node in workflow["nodes"] if node["type"] == "W6A8Compare")["widgets_values"][0] += f"\n{MARKUP}"
    open_workflow(page, workflow)
    page.evaluate("() => app.queuePrompt(0)")
    playwright.expect(page.locator(".w6a8-panel h3:visible")).to_contain_text("B differs from A", timeout=120_000)
    playwright.expect(page.locator(".w6a8-name", has_text=MARKUP)).to_have_count(1)
    screenshot(page, "compare_result")


def test_a_layer_name_stays_text_and_a_slow_backend_shows(page, server):
    # ComfyUI's model classes fix their layer names, so the name goes into a real report on its way to the node.
    loader = ("W6A8ModelLoader", {"unet_name": "flux1-dev.safetensors"})
    output = server.run(model=loader, inspect=("W6A8Inspect", {"model": ["model", 0], "rank_formats": False}))[
        "inspect"
    ]
    (report,) = output["w6a8"]
    max(report["layers"], key=lambda row: row["error"] or 0)["layer"] = MARKUP
    report["backend"] |= {"slow": True, "cause": MARKUP}
    open_workflow(page, EXAMPLES["convert_and_save"])
    page.evaluate("""(output) => app.graph.nodes.find((n) => n.type == "W6A8Inspect").onExecuted(output)""", output)
    playwright.expect(page.locator(".w6a8-worst:visible").first).to_have_text(MARKUP)
    playwright.expect(page.locator(".w6a8-warning:visible")).to_contain_text(f"slow fallback ({MARKUP})")
    assert page.locator(".w6a8-panel img").count() == 0
    assert page.evaluate("window.injected") is None
    screenshot(page, "warning")
