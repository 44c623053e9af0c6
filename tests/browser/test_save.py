"""Save, as the page sees it."""

import re

import pytest

from browser.workflows import LOADER, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
IS_LISTED = "(name) => app.graph.nodes[0].widgets[0].options.values.includes(name)"


def test_the_prefix_takes_dates_and_other_nodes_values(editor, server):
    editor.build(loader=LOADER, save=("W6A8Save", MODEL | {"filename_prefix": "%date:yyyy-MM-dd%_%loader.format%"}))
    editor.run()
    box = editor.shown(text=re.compile(r"diffusion_models/\d{4}-\d\d-\d\d_auto_00001_"))
    expect(box).to_contain_text("with Load Diffusion Model (W6A8)")
    assert len(list((server.base / "output" / "diffusion_models").glob("*_auto_00001_.safetensors"))) == 1
    expect(editor.shown(".w6a8-outdated")).to_have_count(0)


def test_the_lists_and_the_node_follow_the_file(editor, server):
    name = "followed_00001_.safetensors"
    editor.build(loader=LOADER, save=("W6A8Save", MODEL | {"filename_prefix": "followed"}))
    editor.run()
    editor.page.wait_for_function(IS_LISTED, arg=name)

    (server.base / "output" / "diffusion_models" / name).unlink()
    editor.js("window.dispatchEvent(new Event('focus'))")  # the user comes back from the file manager
    box = editor.shown(text=name)
    expect(box).to_contain_text("has been deleted")
    expect(box).not_to_contain_text("Load Diffusion Model")
    editor.page.wait_for_function(f"(name) => !({IS_LISTED})(name)", arg=name)

    editor.run()
    expect(box).to_contain_text(f"Load {name} with")
    expect(box).not_to_contain_text("deleted")
    editor.page.wait_for_function(IS_LISTED, arg=name)
