"""The templates and the web side, in headless Chromium against a real ComfyUI. Set W6A8_SCREENSHOTS to keep pictures.

They are in one file because the test runner starts a server and a browser for each file.
"""

import json
import shutil

import pytest
from live_server import serve
from support import needs_host

needs_host()
playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
if not CHROMIUM:
    pytest.skip("needs Chromium on the PATH", allow_module_level=True)

import av
from browser import stand_ins
from browser.editor import Editor

from testbed import ROOT

pytestmark = pytest.mark.slow
expect = playwright.expect
TEMPLATES = [path.stem for path in sorted((ROOT / "example_workflows").glob("*.json"))]
MARKUP = '<img src=x onerror="window.injected=1">'
LOADED = "13 of 21 layers quantized ("
REPORT = "Where the bytes are"
LOADER = ("W6A8ModelLoader", {"unet_name": "flux1-dev.safetensors"})
MODEL = {"model": ["loader", 0]}
INSPECT = ("W6A8Inspect", MODEL)
VALUES = """() => Object.fromEntries(app.graph.nodes.map((node) =>
    [node.id, (node.widgets ?? []).filter((widget) => widget.serialize !== false).map((widget) => widget.value)]))"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    stand_ins.write(base / "models")
    with serve(base) as running:
        yield running
    shutil.rmtree(base)  # over a gigabyte


@pytest.fixture(scope="module")
def tab(server):
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(60_000)
        expect.set_options(timeout=20_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("dialog", lambda dialog: dialog.accept())
        settings = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.VueNodes.Enabled": False}
        page.request.post(f"{server.url}/settings", data=settings)
        editor = Editor(page, server.url)
        editor.visit()
        yield editor
        browser.close()


@pytest.fixture
def editor(tab):
    """Fails a test during which the page throws, or logs an error about the pack."""
    errors = []

    def logged(message):
        if message.type == "error" and "w6a8" in f"{message.text} {message.location['url']}".lower():
            errors.append(message.text)

    def raised(error):
        errors.append(error.stack)

    tab.page.on("console", logged)
    tab.page.on("pageerror", raised)
    yield tab
    tab.page.remove_listener("console", logged)
    tab.page.remove_listener("pageerror", raised)
    tab.close_other_tabs()
    tab.look()
    assert not errors


def template(editor, name):
    return editor.fetch_template(f"{name}.json").json()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_readable_and_runs_to_its_end(editor, server, name):
    workflow = template(editor, name)
    assert editor.fetch_template(f"{name}.jpg").headers["content-type"] == "image/jpeg"
    editor.open(workflow, name)
    values = editor.js(VALUES)
    for node in workflow["nodes"]:
        assert values[str(node["id"])][: len(node["widgets_values"])] == node["widgets_values"], node["type"]
    assert not editor.overlaps(room=250)
    assert editor.js("app.canvas.ds.scale") > 0.6 and not editor.js("app.canvas.low_quality")
    editor.screenshot(name)

    prompt = stand_ins.shrink(editor.js("async () => (await app.graphToPrompt()).output"))
    outputs = server.run_prompt(prompt)
    for key, node in prompt.items():
        if node["class_type"] in ("SaveImage", "SaveVideo"):
            (file,) = outputs[key]["images"]
            with av.open(server.base / "output" / file["subfolder"] / file["filename"]) as saved:
                assert next(saved.decode(video=0)).to_ndarray(format="rgb24").std() > 1  # NaN would make it black
                assert len(saved.streams.audio) == ("with sound" in name)
        elif node["class_type"].startswith("W6A8") and node["class_type"] != "W6A8Calibrate":
            assert outputs[key], node["class_type"]


def test_a_text_encoder_of_two_files_has_6_bit_layers_in_both(server):
    files = {"clip_name": "clip_l.safetensors", "clip_name2": "clip_g.safetensors", "type": "stable_diffusion"}
    outputs = server.run(
        clip=("W6A8TextEncoderLoader", files | stand_ins.ONE_LAYER | {"format": "w6a8"}),
        text=("CLIPTextEncode", {"clip": ["clip", 0], "text": "a red fox"}),
        inspect=("W6A8Inspect", {"clip": ["clip", 0], "after": ["text", 0]}),
    )
    ran = [row["layer"].partition(".")[0] for row in outputs["inspect"]["w6a8"][0]["layers"] if row["calls"]]
    assert sorted(ran) == ["clip_g", "clip_l"]


def test_advanced_inputs_cover_no_other_node_in_nodes_2(editor):
    editor.look(vue=True)
    for name in TEMPLATES:
        editor.open(template(editor, name), name)
        editor.js("app.graph.nodes.forEach((node) => { node.showAdvanced ||= node.type.startsWith('W6A8') })")
        advanced = "weight_only" if "Apply" in name else "report" if "Benchmark" in name else "group_size"
        expect(editor.shown(".lg-node", advanced).first).to_be_visible()
        assert not editor.overlaps(room=250), name
        editor.screenshot(f"{name}_vue")
        editor.close_other_tabs()


@pytest.mark.parametrize("vue", [False, True])
def test_results_stay_over_a_tab_switch_an_undo_and_a_reload(editor, vue):
    editor.look(vue)
    first = editor.build(loader=LOADER, inspect=INSPECT)
    values = editor.js(VALUES)
    editor.run()
    results = editor.shown(text="13 of 21")
    expect(results).to_have_count(2)
    saved = editor.js("JSON.stringify(app.graph.serialize())")
    assert "13 of 21" not in saved

    editor.open(json.loads(saved), "the same file again")
    editor.settle()
    assert editor.js(VALUES) == values and not results.count()
    editor.switch_to(first)
    expect(results).to_have_count(2)

    editor.set("loader", keep="txt")
    editor.command("Comfy.Undo")
    assert editor.js(VALUES) == values
    expect(results).to_have_count(2)

    if vue:  # a reload is slow, and does not depend on the renderer
        editor.page.wait_for_timeout(700)  # the editor stores its tabs after a pause
        editor.visit()
        expect(results).to_have_count(2)


def test_results_and_warnings_go_to_the_workflow_that_ran(editor, tmp_path):
    (hold := tmp_path / "hold").touch()
    sampler = ("TestSampler", MODEL | {"hold_while": str(hold), "notice": MARKUP})
    nodes = {"loader": LOADER, "sampler": sampler, "inspect": ("W6A8Inspect", {"model": ["sampler", 0]})}
    first = editor.build(**nodes)
    editor.queue()
    editor.build(**nodes)
    hold.unlink()
    editor.wait()
    editor.settle()
    assert not editor.shown().count()
    editor.switch_to(first)
    expect(editor.shown(text=REPORT)).to_have_count(1)
    warnings = editor.shown(text=LOADED).locator(".w6a8-warning")
    expect(warnings).to_have_text([f"⚠ {MARKUP}"])  # it was sent twice
    editor.screenshot("notice")

    editor.run()  # from the cache: the warning still holds
    expect(warnings).to_have_count(1)
    editor.set("sampler", notice="")
    editor.run()
    expect(warnings).to_have_count(0)
    expect(editor.shown(".w6a8-note", MARKUP)).to_contain_text("In an earlier run")
    editor.set("loader", group_size="32")
    editor.run()
    expect(editor.shown(text=MARKUP)).to_have_count(0)
    expect(editor.shown(text=LOADED)).to_have_count(1)


@pytest.mark.parametrize("vue", [False, True])
def test_a_bypassed_or_failed_node_loses_its_line(editor, vue):
    editor.look(vue)
    dense = ("UNETLoader", {"unet_name": "flux1-dev.safetensors"})
    editor.build(
        loader=dense, quantize=("W6A8QuantizeModel", MODEL), inspect=("W6A8Inspect", {"model": ["quantize", 0]})
    )
    editor.run()
    expect(editor.shown(text=LOADED)).to_have_count(1)
    editor.on_node("quantize", "app.canvas.selectItems([node])")
    for lines in (0, 1):
        editor.command("Comfy.Canvas.ToggleSelectedNodes.Bypass")
        editor.commit()
        expect(editor.shown(text=LOADED)).to_have_count(lines)

    editor.set("quantize", budget="plenty")
    editor.run()
    expect(editor.shown()).to_have_count(1)  # Inspect did not run, so its report of the earlier model is gone
    expect(editor.shown(".w6a8-failure")).to_contain_text("Write it like 11GB")
    editor.screenshot(f"failure{'_vue' * vue}")
    editor.set("quantize", budget="")
    editor.run()
    expect(editor.shown(text=LOADED)).to_have_count(1)
    expect(editor.shown(".w6a8-failure")).to_have_count(0)


def test_a_file_that_is_gone_replaces_the_loaders_line(editor):
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.run()
    editor.set("loader", unet_name="gone.safetensors")
    editor.queue()
    expect(editor.shown(".w6a8-failure")).to_contain_text("gone.safetensors")
    expect(editor.shown(text=LOADED)).to_have_count(0)


def test_a_note_is_on_the_node_and_comes_back_from_comfyuis_cache(editor):
    nodes = {"loader": ("W6A8ModelLoader", LOADER[1] | {"keep": "atention"}), "inspect": INSPECT}
    for _ in ("loaded", "cached, in another tab"):
        editor.build(**nodes)
        editor.run()
        expect(editor.shown(text=LOADED).locator(".w6a8-warning")).to_contain_text("'atention' matches no layer")
    editor.screenshot("note")


def test_save_says_which_loader_to_use(editor):
    editor.build(loader=LOADER, save=("W6A8Save", MODEL))
    editor.run()
    expect(editor.shown(text="diffusion_models/w6a8_")).to_contain_text("with Load Diffusion Model (W6A8)")


def sampling(model):
    links = {"model": [model, 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0]}
    settings = {"seed": 1, "steps": 1, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    return {
        "text": ("TestText", {}),
        "latent": ("EmptySD3LatentImage", {"width": 64, "height": 64, "batch_size": 1}),
        "sampler": ("KSampler", links | settings),
        "last": ("W6A8Inspect", MODEL | {"after": ["sampler", 0]}),
    }


def test_inspect_counts_afresh_after_a_sampler_ran(server):
    def calls(**others):
        (report,) = server.run(loader=LOADER, inspect=INSPECT, **others)["inspect"]["w6a8"]
        return sum(report["backend"]["ran"].values())

    before = calls()
    calls(**sampling("loader"))
    assert calls() == before + 13


def test_an_unfused_block_in_a_real_sampler_shows_on_the_loader_and_on_inspect(editor):
    editor.build(
        loader=("W6A8ModelLoader", LOADER[1] | {"effort": "fast"}), hook=("TestHook", MODEL), **sampling("hook")
    )
    editor.run()
    editor.command("Comfy.Canvas.FitView")
    for box in (editor.shown(text=LOADED), editor.shown(text=REPORT)):
        expect(box.locator(".w6a8-warning", has_text="unfused").first).to_contain_text("the patch attn1_patch")
    expect(editor.shown("section", "Where the time of a pass goes")).to_contain_text("attention")
    editor.screenshot("unfused")


@pytest.mark.parametrize(
    ("typed", "found"), [("Load CLIP", "Load Text Encoder (W6A8)"), ("Apply (W6A8)", "Apply W6A8")]
)
def test_search_finds_the_nodes_by_the_names_that_users_know(editor, typed, found):
    editor.command("Comfy.NewBlankWorkflow")
    editor.page.mouse.dblclick(700, 450)
    editor.page.get_by_role("combobox").last.fill(typed)
    expect(editor.page.get_by_role("option").filter(has_text=found).first).to_be_visible()
    editor.page.keyboard.press("Escape")


def test_a_result_shows_inside_a_subgraph(editor):
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.on_node("loader", "void app.graph.convertToSubgraph(new Set([node]))")
    editor.run()
    editor.js(
        "() => { const node = app.graph.nodes.find((n) => n.subgraph); app.canvas.openSubgraph(node.subgraph, node) }"
    )
    expect(editor.shown(text=LOADED)).to_have_count(1)


@pytest.mark.parametrize(("vue", "theme"), [(False, "dark"), (True, "light")])
def test_the_box_fits_zooms_and_is_no_parameter(editor, vue, theme):
    editor.look(vue, theme)
    editor.build(loader=LOADER, inspect=("W6A8Inspect", MODEL | {"save_report": "html", "rank_formats": True}))
    editor.run()
    report = editor.shown(text=REPORT)
    for words in ("single_blocks.*.linear1", "None stands out", "this one is quantized already"):
        expect(report).to_contain_text(words)
    editor.page.wait_for_function(  # the nodes have grown around their results
        "[...document.querySelectorAll('.w6a8-panel')].every((box) => box.scrollHeight <= box.clientHeight + 1)"
    )
    with editor.page.expect_download() as download:
        report.get_by_role("link").click()
    page = download.value.path().read_text(encoding="utf-8")
    assert REPORT in page and "<h2>loader: flux1-dev.safetensors</h2>" in page

    width = report.bounding_box()["width"]
    editor.on_node("inspect", "app.canvas.selectItems([node])")
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    panel = editor.page.get_by_test_id("properties-panel")
    expect(panel).to_contain_text("rank_formats")
    assert "w6a8_result" not in panel.inner_text() and report.bounding_box()["width"] == width
    editor.screenshot(f"inspect_{theme}{'_vue' * vue}")
    panel.get_by_role("button", name="Toggle properties panel").click()

    report.hover()
    editor.page.mouse.wheel(0, 120)
    editor.page.wait_for_function("app.canvas.ds.scale < 1")


def test_inspect_draws_outliers_times_and_loras_with_names_as_text(editor, server):
    # ComfyUI's model classes fix their layer names, so a real report is changed on its way to the view.
    (report,) = server.run(loader=LOADER, inspect=INSPECT)["inspect"]["w6a8"]
    odd, slow, *rest = (row for row in report["layers"] if row["error"])
    report["layers"], report["attention"]["seconds"] = [odd, slow, *(row | {"seconds": None} for row in rest)], 0.1
    odd |= {"layer": MARKUP, "error": 0.09, "seconds": 0.1}
    slow["seconds"] = 0.3
    report["loras"] = [{"text": f"{MARKUP} at strength 0.8", "noisy": False}]
    report["backend"] |= {"slow": True, "cause": MARKUP}
    report["card"]["memory"] = 12 << 30
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.run()
    editor.js(
        """async (report) => {
            const { recordOf } = await import("/extensions/comfy-w6a8/results.js");
            recordOf(app.extensionManager.workflow.activeWorkflow).executed("2", { w6a8: [report] });
            app.api.dispatchCustomEvent("graphChanged", app.graph.serialize());
        }""",
        report,
    )
    expect(editor.shown("section", "the worst of 1 layer").locator(".w6a8-name").last).to_have_text(MARKUP)
    times = editor.shown("section", "Where the time of a pass goes").locator(".w6a8-number")
    expect(times).to_have_text(["300.0 ms, 60%", "100.0 ms, 20%", "100.0 ms, 20%"])
    expect(editor.shown("section", "LoRAs")).to_contain_text(f"{MARKUP} at strength 0.8")
    expect(editor.shown(".w6a8-warning")).to_contain_text(f"slow fallback ({MARKUP})")
    assert not editor.page.locator(".w6a8-panel img").count() and editor.js("window.injected") is None
    editor.screenshot("outliers")


@pytest.mark.parametrize(("vue", "theme"), [(False, "light"), (True, "dark")])
def test_compare_shows_a_verdict_two_pictures_and_bars_on_one_scale(editor, vue, theme):
    editor.look(vue, theme)
    editor.open(template(editor, "Compare with the original"), "compare")
    editor.set("Load Text Encoder (W6A8)", **stand_ins.CLIP_L, **stand_ins.ONE_LAYER, clip_name2="(none)")
    editor.set("Picture size", width=64, height=64)
    editor.set("Compare (W6A8)", steps=2, save_report="html")
    editor.run()
    report = editor.shown(text="B differs from A")
    expect(report.locator("h3")).to_contain_text("FP8")
    expect(report.locator("img")).to_have_count(2)
    for picture in report.locator("img").all():
        expect(picture).to_have_js_property("naturalWidth", 64)
    errors = report.locator("section", has_text="Difference from A")
    widths = [bar.bounding_box()["width"] for bar in errors.locator(".w6a8-bar").all()]
    numbers = [float(text.rstrip("%")) for text in errors.locator(".w6a8-number").all_inner_texts()]
    assert len(widths) == 6
    assert [w / max(widths) for w in widths] == pytest.approx([n / max(numbers) for n in numbers], abs=0.01)
    with editor.page.expect_download() as download:
        report.get_by_role("link", name="w6a8_reports").click()
    page = download.value.path().read_text(encoding="utf-8")
    assert "B is Load Diffusion Model: flux1-dev.safetensors → Quantize Model (W6A8)" in page
    editor.command("Comfy.Canvas.FitView")
    editor.screenshot(f"compare_{theme}{'_vue' * vue}")


def test_calibrate_shows_its_progress_after_each_run(editor):
    editor.build(
        clip=("CLIPLoader", stand_ins.CLIP_L),
        calibrate=("W6A8Calibrate", {"name": "progress", "clip": ["clip", 0]}),
        text=("CLIPTextEncode", {"clip": ["calibrate", 1], "text": "a red fox"}),
        show=("PreviewAny", {"source": ["text", 0]}),
    )
    editor.run()
    expect(editor.shown(text="0 of 72 layers have enough rows after 1 run: about 3 more")).to_have_count(1)
    editor.set("text", text="a blue bird")
    editor.run()
    editor.run()  # from the cache
    expect(editor.shown(text="have enough rows after 2 runs")).to_have_count(1)
