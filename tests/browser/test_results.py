"""Results on the nodes: where they show, how long they stay, and what they leave alone."""

import json

import pytest

from browser.workflows import INSPECT, LOADED, LOADER, MARKUP, MODEL, REPORT, VALUES

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
LAYOUT = "app.graph.serialize().nodes.map(({ pos, size }) => [pos, size])"
DENSE = ("UNETLoader", LOADER[1])
FADED = ".w6a8-outdated"


@pytest.fixture
def hold(tmp_path):
    """TestSampler waits while this file exists."""
    (file := tmp_path / "hold").touch()
    yield file
    file.unlink(missing_ok=True)


@pytest.mark.parametrize("vue", [False, True])
def test_results_stay_over_a_tab_switch_and_an_undo(editor, vue):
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


def test_results_and_warnings_go_to_the_workflow_that_ran(editor, hold):
    sampler = ("TestSampler", MODEL | {"hold_while": str(hold), "notice": MARKUP})
    nodes = {"loader": LOADER, "sampler": sampler, "inspect": ("W6A8Inspect", {"model": ["sampler", 0]})}
    first = editor.build(**nodes)
    editor.queue()
    editor.build(**nodes)
    hold.unlink()
    editor.wait()
    editor.settle()
    assert not editor.shown(".w6a8-content").count()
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
    editor.build(
        loader=DENSE, quantize=("W6A8QuantizeModel", MODEL), inspect=("W6A8Inspect", {"model": ["quantize", 0]})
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
    expect(editor.shown(".w6a8-content")).to_have_count(
        1
    )  # Inspect did not run, so its report of the earlier model is gone
    expect(editor.shown(".w6a8-failure")).to_contain_text("Write it like 11GB")
    editor.screenshot(f"failure{'_vue' * vue}")
    editor.set("quantize", budget="")
    editor.run()
    expect(editor.shown(text=LOADED)).to_have_count(1)
    expect(editor.shown(".w6a8-failure")).to_have_count(0)


def test_a_note_is_on_the_node_and_comes_back_from_comfyuis_cache(editor):
    nodes = {"loader": ("W6A8ModelLoader", LOADER[1] | {"keep": "atention"}), "inspect": INSPECT}
    for _ in ("loaded", "cached, in another tab"):
        editor.build(**nodes)
        editor.run()
        expect(editor.shown(text=LOADED).locator(".w6a8-warning")).to_contain_text("'atention' matches no layer")
    editor.screenshot("note")


@pytest.mark.parametrize("vue", [False, True])
def test_a_result_stays_inside_its_node_and_takes_no_click_meant_for_another(editor, vue):
    editor.look(vue)
    editor.build(loader=("W6A8ModelLoader", LOADER[1] | {"keep": "atention"}), inspect=INSPECT)
    editor.on_node("loader", "void node.setSize(node.computeSize())")
    editor.on_node("inspect", "void node.setSize([300, node.computeSize()[1]])")
    editor.settle()
    height = editor.on_node("loader", "node.getBounding()[3] - LiteGraph.NODE_TITLE_HEIGHT")
    editor.on_node("inspect", f"void (node.pos = [40, {60 + height + 40}])")
    editor.settle()
    layout = editor.js(LAYOUT)

    editor.run()
    box = editor.shown(text=LOADED)
    expect(box.locator(".w6a8-warning")).to_be_in_viewport()
    editor.settle()
    editor.screenshot(f"close_together{'_vue' * vue}")
    assert editor.js(LAYOUT) == layout and not editor.overlaps()
    edges = box.bounding_box()
    assert edges["y"] + edges["height"] <= editor.on_screen("loader", 0, height)[1] + 1

    editor.page.mouse.click(*editor.on_screen("inspect", 150, -15))
    assert editor.js("[...app.canvas.selectedItems].map((node) => node.title)") == ["inspect"]
    editor.js("app.canvas.deselectAll()")
    editor.shown(text=REPORT).get_by_role("button", name="Show all").click()
    expect(editor.shown(".w6a8-dialog").get_by_text("Advice")).to_be_in_viewport()
    editor.page.keyboard.press("Escape")
    expect(editor.page.locator(".w6a8-dialog")).to_have_count(0)


def test_the_box_of_a_node_that_is_out_of_sight_takes_no_click(editor):
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.on_node("inspect", "void (node.pos = [9000, 9000])")
    editor.run()
    editor.on_node("loader", "void node.collapse()")
    editor.settle()
    hits = """() => [...Array(28 * 16).keys()].filter((i) =>
        document.elementFromPoint(80 + 50 * (i % 28), 80 + 50 * Math.floor(i / 28)).closest('.dom-widget'))"""
    assert editor.js(hits) == []


def test_results_that_arrive_during_a_reload_come_from_the_history(editor, server, hold):
    sampler = ("TestSampler", MODEL | {"hold_while": str(hold), "notice": "said while nobody listened"})
    editor.build(loader=LOADER, sampler=sampler, inspect=("W6A8Inspect", {"model": ["sampler", 0]}))
    editor.queue()
    editor.page.wait_for_timeout(700)  # the editor stores its tabs after a pause

    editor.page.goto(f"{server.url}/queue")
    hold.unlink()
    server.run(last=("PreviewAny", {"source": "the queue is empty after this"}))
    editor.visit()
    expect(editor.shown(text=REPORT)).to_have_count(1)
    expect(editor.shown(text=LOADED).locator(".w6a8-warning")).to_contain_text("while nobody listened")
    expect(editor.shown(FADED)).to_have_count(0)


def test_results_stay_after_save_as(editor):
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.run()
    for name in ("first name", "second name"):  # the first renames the tab, and the second opens a new one
        editor.js("void app.extensionManager.command.execute('Comfy.SaveWorkflowAs')")
        field = editor.page.get_by_role("dialog").get_by_role("textbox")
        field.fill(name)
        field.press("Enter")
        tab = "app.extensionManager.workflow.activeWorkflow"
        editor.page.wait_for_function(f"(name) => {tab}.filename == name && !{tab}.isTemporary", arg=name)
        expect(editor.page.get_by_role("dialog")).to_have_count(0)
        expect(editor.shown(text="13 of 21")).to_have_count(2)


@pytest.mark.parametrize("vue", [False, True])
def test_a_result_inside_a_subgraph_shows_on_the_subgraphs_node_too(editor, vue):
    editor.look(vue)
    editor.build(loader=LOADER, inspect=INSPECT)
    editor.on_node("loader", f"void (node.title = {json.dumps(MARKUP)})")
    outer = editor.to_subgraph(editor.to_subgraph(MARKUP))
    editor.on_node(outer, "void ((node.pos = [0, 60]), node.setSize([420, 100]))")
    editor.run()
    chip = editor.shown(".w6a8-chip", LOADED)
    expect(chip).to_have_count(1)
    editor.screenshot(f"subgraph{'_vue' * vue}")
    edges, (left, top) = chip.bounding_box(), editor.on_screen(outer, 0, -30)
    assert left + 150 < edges["x"] < left + 420 - edges["width"] and top < edges["y"] < top + 30 - edges["height"]

    chip.click()
    expect(editor.shown(".w6a8-dialog", LOADED).locator("h2")).to_have_text(MARKUP)
    editor.shown(".w6a8-dialog").get_by_role("button", name="Close").click()
    editor.enter_subgraph()
    editor.enter_subgraph()
    expect(editor.shown(text=LOADED)).to_have_count(1)
    expect(chip).to_have_count(0)
    assert editor.js("window.injected") is None


def test_a_result_fades_while_an_input_that_it_depends_on_differs(editor):
    editor.build(
        loader=DENSE,
        quantize=("W6A8QuantizeModel", MODEL),
        inspect=("W6A8Inspect", {"model": ["quantize", 0]}),
        sampler=("TestSampler", {"model": ["quantize", 0]}),
    )
    editor.on_node("sampler", "void node.connect(0, app.graph.getNodeById(3), 'after')")
    editor.run()
    expect(editor.shown(text="13 of 21")).to_have_count(2)

    for title, name, value, faded in [
        ("sampler", "notice", "only orders the nodes", 0),
        ("inspect", "rank_formats", True, 1),
        ("quantize", "keep", "txt", 2),
        ("loader", "unet_name", "another.safetensors", 2),
    ]:
        before = editor.on_node(title, f"node.widgets.find((widget) => widget.name == '{name}').value")
        editor.set(title, **{name: value})
        assert editor.shown(FADED).count() == faded, name
        editor.set(title, **{name: before})
        assert editor.shown(FADED).count() == 0, name

    editor.on_node("quantize", "void node.disconnectInput(0)")
    editor.commit()
    expect(editor.shown(FADED)).to_have_count(2)
    expect(editor.shown(f"{FADED} > p").first).to_have_css("opacity", "0.45")


def test_a_subgraphs_label_fades_when_its_promoted_input_changes(editor):
    editor.build(
        file=("PrimitiveString", {"value": "txt"}),
        loader=(LOADER[0], LOADER[1] | {"keep": ["file", 0]}),
        inspect=INSPECT,
    )
    subgraph = editor.to_subgraph("loader")
    editor.on_node("file", "void app.graph.remove(node)")  # which leaves a promoted widget
    editor.run()
    expect(editor.shown(".w6a8-chip:not(.w6a8-faded)")).to_have_count(1)
    editor.on_node(subgraph, "void (node.widgets[0].value = 'img')")
    editor.commit()
    expect(editor.shown(".w6a8-chip.w6a8-faded")).to_have_count(1)


def test_a_script_queues_a_prompt_with_no_workflow_open(editor, server):
    prompt = {"1": {"class_type": LOADER[0], "inputs": LOADER[1]}}
    prompt["2"] = {"class_type": "W6A8Inspect", "inputs": {"model": ["1", 0]}}
    editor.command("Comfy.NewBlankWorkflow")
    queued = editor.js(
        """async (output) => {
            const store = app.extensionManager.workflow, tab = store.activeWorkflow;
            const ended = new Promise((done) => app.api.addEventListener("execution_success", done, { once: true }));
            store.activeWorkflow = null;
            const answer = await app.api.queuePrompt(0, { output, workflow: {} });
            await ended;
            store.activeWorkflow = tab;
            return answer.prompt_id;
        }""",
        prompt,
    )
    editor.settle()
    assert server.request(f"/comfy_w6a8/jobs/{queued}")["outputs"]["2"]["w6a8"]
    assert server.request("/comfy_w6a8/jobs/never-queued") == {"state": "unknown"}
    assert not editor.shown(".w6a8-content").count()


def test_benchmark_shows_a_table_and_copies_markdown(editor):
    editor.build(benchmark=("W6A8Benchmark", {}))
    editor.run()
    table = editor.shown().get_by_role("table")
    expect(table.get_by_role("columnheader", name="Speed-up")).to_be_visible()
    titles = table.locator("tbody td:first-child").all_inner_texts()
    assert len(titles) >= 3 and "|" not in editor.shown().inner_text()
    editor.screenshot("benchmark")

    editor.shown().get_by_role("button", name="Copy as Markdown").click()
    copied = editor.js("navigator.clipboard.readText()")
    assert all(f"| {title} |" in copied for title in titles)
