"""Which inputs a node shows, and its help."""

import json
import re

import pytest

from browser.workflows import LOADER, VALUES
from testbed import ROOT

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
LOADERS = ["W6A8ModelLoader", "W6A8CheckpointLoader", "W6A8TextEncoderLoader", "W6A8VAELoader"]
# A row that the classic renderer draws is one that it finds under the pointer.
DRAWN = """[...new Set([...Array(Math.floor(node.size[1])).keys()].map((y) =>
    node.getWidgetOnPos(node.pos[0] + 100, node.pos[1] + y, true)?.name))]
    .filter((name) => name && name != 'w6a8_result')"""
IS_CUT_OFF = """(page) =>
    [page, ...page.querySelectorAll('*')].some((one) => one.clientWidth && one.scrollWidth > one.clientWidth + 1)"""


def shown_inputs(editor, title, vue):
    editor.settle()
    if not vue:
        return editor.on_node(title, DRAWN)
    rows = editor.shown(f".lg-node[data-node-id='{editor.on_node(title, 'node.id')}'] .lg-node-widget")
    return [row.inner_text().split()[0] for row in rows.filter(has_not=editor.page.locator(".w6a8-panel")).all()]


@pytest.mark.parametrize("vue", [False, True])
def test_a_loader_shows_four_inputs_at_most_and_the_rest_after_one_click(editor, vue):
    editor.look(vue)
    editor.build(**{kind: (kind, {}) for kind in LOADERS})
    editor.js("() => { app.canvas.ds.scale = 0.7; app.canvas.ds.offset = [120, 160]; app.canvas.setDirty(true, true) }")
    for kind in LOADERS:
        assert 1 <= len(shown_inputs(editor, kind, vue)) <= 4, kind

    title, values = LOADERS[0], editor.js(VALUES)
    few, height = shown_inputs(editor, title, vue), editor.on_node(title, "node.size[1]")
    assert height < 300 and few[0] == "unet_name"
    left = editor.page.locator(".lg-node[data-node-id='1']") if vue else editor.page
    left.get_by_role("button", name="Show advanced" if vue else f"{len(values['1']) - len(few)} more").first.click()
    assert len(shown_inputs(editor, title, vue)) == len(values["1"])
    editor.screenshot(f"inputs{'_vue' * vue}")
    left.get_by_role("button", name="Hide advanced" if vue else "Fewer").click()
    assert shown_inputs(editor, title, vue) == few and editor.js(VALUES) == values
    assert vue or editor.on_node(title, "node.size[1]") == height


def test_a_folded_input_keeps_its_value_and_shows_when_it_is_linked(editor):
    editor.build(
        text=("PrimitiveString", {"value": "mlp"}),
        loader=(LOADER[0], LOADER[1] | {"keep": "txt", "group_size": "32", "include": ["text", 0]}),
    )
    editor.open(json.loads(editor.js("JSON.stringify(app.graph.serialize())")), "saved")
    inputs = editor.prompt()["2"]["inputs"]
    assert (inputs["keep"], inputs["group_size"], inputs["include"]) == ("txt", "32", ["1", 0])
    assert "w6a8_result" not in inputs
    assert "keep" not in shown_inputs(editor, "loader", vue=False)
    end = editor.on_node("loader", "node.getInputPos(node.findInputSlot('include'))[1] - node.pos[1]")
    assert 40 < end < editor.on_node("loader", "node.computeSize()[1]")  # the link ends at a row of its own
    expect(editor.shown(".w6a8-fold")).to_contain_text("2 set")


def test_each_help_page_fits_the_side_panel(editor):
    pages = {path.stem: path.read_text(encoding="utf-8") for path in (ROOT / "web" / "docs").glob("*.md")}
    editor.build(**{kind: (kind, {}) for kind in pages})
    editor.page.get_by_role("button", name="Toggle properties panel").click()
    panel, too_wide = editor.page.get_by_test_id("properties-panel"), []
    try:
        for kind, text in pages.items():
            editor.on_node(kind, "void app.canvas.selectItems([node])")
            panel.get_by_role("tab", name="Info").click()
            page = panel.locator(".markdown-content")
            expect(page).to_contain_text(max(re.findall(r"[A-Za-z, ]+", text), key=len).strip())
            if page.evaluate(IS_CUT_OFF):
                too_wide.append(kind)
        editor.screenshot("help")
    finally:
        panel.get_by_role("button", name="Toggle properties panel").click()
    assert len(pages) >= 13 and not too_wide
