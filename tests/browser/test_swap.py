"""The commands that swap a workflow's loaders for the pack's, and back."""

import json
from pathlib import Path

import pytest
from support import convert

from browser.workflows import LOADED, LOADER, MARKUP, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
OFFICIAL = Path(pytest.importorskip("comfyui_workflow_templates_json").__file__).with_name("templates")
TO_PACK, TO_STOCK = "comfy-w6a8.UseW6A8Loaders", "comfy-w6a8.UseStockLoaders"
SAVED = "JSON.parse(JSON.stringify(app.rootGraph.serialize()))"

# For each stock loader: the pack's, and the pack's names for the inputs that must carry over.
ENCODER = "W6A8TextEncoderLoader"
SWAPS = {
    "UNETLoader": ("W6A8ModelLoader", {"unet_name": "unet_name"}),
    "CheckpointLoaderSimple": ("W6A8CheckpointLoader", {"ckpt_name": "ckpt_name"}),
    "CLIPLoader": (ENCODER, {"clip_name": "clip_name", "type": "type"}),
    "DualCLIPLoader": (ENCODER, {"clip_name1": "clip_name", "clip_name2": "clip_name2", "type": "type"}),
    "LTXAVTextEncoderLoader": (ENCODER, {"text_encoder": "clip_name", "ckpt_name": "ckpt_name"}),
}
NO_DIFFUSION_MODELS = ("sam3",)  # how their files' names start


def most_used(count):
    index = json.loads((OFFICIAL / "index.json").read_text(encoding="utf-8"))
    usage = {
        template["name"]: template.get("usage", 0)
        for category in index
        for template in category["templates"]
        if template.get("openSource", True) and not template["name"].startswith("api_")
    }
    return sorted(usage, key=lambda name: (-usage[name], name))[:count]


def open_official(editor, name):
    editor.open(json.loads((OFFICIAL / f"{name}.json").read_text(encoding="utf-8")), name)


def graphs(workflow):
    return {graph["id"]: graph for graph in [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]}


def wiring(graph):
    """Each link, with the name of the input that it ends at."""
    inputs = {str(node["id"]): [one["name"] for one in node.get("inputs", [])] for node in graph["nodes"]}
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    links = [link[:5] if isinstance(link, list) else [link[key] for key in keys] for link in graph["links"]]
    return {
        (link, str(origin), output, str(target), inputs[str(target)][slot] if str(target) in inputs else slot)
        for link, origin, output, target, slot in links
    }


def is_swappable(kind, values):
    return kind in SWAPS and not any(str(value).startswith(NO_DIFFUSION_MODELS) for value in values)


def assert_only_the_loaders_differ(before, after):
    swapped = 0
    for graph, new_graph in zip(graphs(before).values(), graphs(after).values(), strict=True):
        new_nodes, names = {node["id"]: node for node in new_graph["nodes"]}, {}
        assert len(new_nodes) == len(graph["nodes"])
        for node in graph["nodes"]:
            new, kept = new_nodes[node["id"]], ["title", "pos", "mode", "flags", "color"]
            if is_swappable(node["type"], node.get("widgets_values") or []):
                swapped += 1
                kind, names[str(node["id"])] = SWAPS[node["type"]]
                assert new["type"] == kind and new["widgets_values"][0] == node["widgets_values"][0]
                assert new["properties"].get("models") == node["properties"].get("models")
            else:
                kept += ["type"] + ["widgets_values"] * ("3D" not in node["type"])  # a viewer keeps its camera there
            assert [new.get(key) for key in kept] == [node.get(key) for key in kept], node["type"]
        renamed = {(*link, target, names.get(target, {}).get(end, end)) for *link, target, end in wiring(graph)}
        assert wiring(new_graph) == renamed
        assert all(new_graph.get(key) == graph.get(key) for key in ("name", "groups", "inputs", "outputs"))
    return swapped


def without_cameras(prompt):
    for node in prompt.values():
        node["inputs"].pop("viewport_state", None)
    return prompt


def told(editor):
    """The last message, which is then closed."""
    toast = editor.page.locator(".p-toast-message, [data-testid=toast]").filter(has_text="loader").last
    text = toast.inner_text()
    editor.close_messages()
    toast.wait_for(state="hidden")
    return text


@pytest.mark.parametrize("name", most_used(25))
def test_an_official_template_differs_only_in_its_loaders(editor, page_errors, name):
    open_official(editor, name)
    saved, prompt = editor.js(SAVED), without_cameras(editor.prompt())
    editor.command(TO_PACK)
    assert assert_only_the_loaders_differ(saved, editor.js(SAVED)) > 0

    swapped = without_cameras(editor.prompt())
    assert swapped.keys() == prompt.keys()
    for key, node in prompt.items():
        if not is_swappable(node.get("class_type"), node["inputs"].values()):
            assert swapped[key] == node
            continue
        kind, names = SWAPS[node["class_type"]]
        assert swapped[key]["class_type"] == kind
        assert [swapped[key]["inputs"][new] for new in names.values()] == [node["inputs"][old] for old in names]
    # The frontend throws on opening some templates that are newer than it.
    page_errors[:] = [error for error in page_errors if "w6a8" in error.lower()]


@pytest.mark.parametrize("vue", [False, True])
def test_one_undo_takes_it_back_and_swapping_back_gives_the_first_prompt(editor, vue):
    editor.look(vue)
    open_official(editor, "video_ltx2_3_i2v")
    stock = editor.prompt()
    editor.command(TO_PACK)
    swapped = editor.prompt()
    assert swapped != stock and editor.js("app.extensionManager.workflow.activeWorkflow.isModified")
    assert next(node for node in swapped.values() if node["class_type"] == ENCODER)["inputs"]["type"] == "ltxv"
    editor.command("Comfy.Undo")
    assert editor.prompt() == stock
    editor.command("Comfy.Redo")
    assert editor.prompt() == swapped
    editor.command(TO_STOCK)
    assert editor.prompt() == stock
    assert "w6a8" not in json.dumps(editor.js(SAVED)).lower()


def test_the_context_menu_swaps_and_the_workflow_runs(editor):
    editor.build(loader=("UNETLoader", LOADER[1]), sampler=("TestSampler", MODEL))
    editor.settle()
    editor.page.mouse.click(*editor.on_screen("loader", 150, -15), button="right")
    editor.page.get_by_text("Use W6A8 loaders").click()
    assert "Swapped loader #1" in told(editor)
    editor.run()
    expect(editor.shown(text=LOADED)).to_have_count(1)

    editor.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").first.click()
    editor.page.get_by_role("menuitem", name="Edit").hover()
    expect(editor.page.get_by_role("menuitem", name="Use W6A8 loaders").last).to_be_visible()
    editor.page.get_by_role("menuitem", name="Use stock loaders").last.click()
    assert "Swapped 1 loader to stock" in told(editor)
    assert editor.on_node("loader", "node.type") == "UNETLoader"


def test_a_promoted_list_gets_the_files_that_only_the_pack_lists(editor, server):
    (file := server.base / "models" / "diffusion_models" / "listed.gguf").touch()
    editor.js("app.refreshComboInNodes()")
    file.unlink()
    open_official(editor, "image_z_image_turbo")
    listed = """app.graph.nodes.find((node) => node.subgraph).widgets
        .find((widget) => widget.name == 'unet_name').options.values.includes('listed.gguf')"""
    assert not editor.js(listed)
    editor.command(TO_PACK)
    assert editor.js(listed)


def test_loaders_of_several_text_encoders_go_there_and_back(editor):
    def files(count):
        return {f"clip_name{i}": f"{i}.safetensors" for i in range(1, count + 1)}

    editor.build(
        two=("DualCLIPLoader", files(2) | {"type": "sdxl"}),
        three=("TripleCLIPLoader", files(3)),
        four=("QuadrupleCLIPLoader", files(4)),
    )
    stock = editor.prompt()
    editor.command(TO_PACK)
    names = ("clip_name", "clip_name2", "clip_name3", "clip_name4", "type")
    assert [[node["inputs"][name] for name in names] for node in editor.prompt().values()] == [
        [*files(2).values(), "(none)", "(none)", "stable_diffusion"],
        [*files(3).values(), "(none)", "sd3"],
        [*files(4).values(), "hidream"],
    ]
    editor.command(TO_STOCK)
    assert editor.prompt() == stock


def test_gguf_loaders_are_swapped_whether_or_not_their_pack_is_installed(editor):
    def node(number, kind, output, *values):
        outputs = [{"name": output, "type": output, "links": []}]
        place = {"pos": [400 * number, 100], "size": [300, 110], "flags": {}, "order": number, "mode": 0}
        return place | {"id": number, "type": kind, "outputs": outputs, "properties": {}, "widgets_values": values}

    nodes = [
        node(1, "UnetLoaderGGUF", "MODEL", "a.gguf"),
        node(2, "UnetLoaderGGUFAdvanced", "MODEL", "b.gguf", "float16", "default", False),
        node(3, "DualCLIPLoaderGGUF", "CLIP", "t5.gguf", "clip_l.safetensors", "flux"),
    ]
    editor.open({"nodes": nodes, "links": [], "last_node_id": 3, "last_link_id": 0, "version": 0.4}, "gguf")
    editor.command(TO_PACK)
    assert "#2 loses dequant_dtype float16." in told(editor)
    first, second, encoder = (node["inputs"] for node in editor.prompt().values())
    assert (first["unet_name"], second["unet_name"]) == ("a.gguf", "b.gguf")
    assert (encoder["clip_name"], encoder["clip_name2"], encoder["type"]) == ("t5.gguf", "clip_l.safetensors", "flux")

    editor.command(TO_STOCK)
    assert "t5.gguf loads only with ComfyUI-GGUF." in told(editor)
    is_installed = editor.js("'UnetLoaderGGUF' in LiteGraph.registered_node_types")
    model, encoders = ("UnetLoaderGGUF", "DualCLIPLoaderGGUF") if is_installed else ("UNETLoader", "DualCLIPLoader")
    assert [node["class_type"] for node in editor.prompt().values()] == [model, model, encoders]


def test_it_says_what_it_left_and_why(editor):
    editor.build(
        **{MARKUP: ("CLIPLoader", {"device": "cpu"})},
        bundle=("CheckpointLoaderSimple", {}),
        decode=("VAEDecode", {"vae": ["bundle", 2]}),
        video=("ImageOnlyCheckpointLoader", {}),
        cast=("UNETLoader", LOADER[1] | {"weight_dtype": "fp8_e4m3fn"}),
    )
    before = editor.prompt()
    editor.command(TO_PACK)
    editor.screenshot("swap_left")
    assert told(editor).splitlines()[-6:] == [
        "Swapped cast #5.",
        f"Left {MARKUP} #1: it is set to run on the CPU, and the W6A8 loader has no such input.",
        "Left bundle #2: its diffusion model is not used.",
        "Left video #4: no W6A8 loader does its job. Apply W6A8 can follow it.",
        "cast #5 loses weight_dtype fp8_e4m3fn.",
        "One undo takes it back.",
    ]
    assert [key for key, node in editor.prompt().items() if node != before[key]] == ["5"]
    assert editor.js("window.injected") is None

    editor.command("Comfy.NewBlankWorkflow")
    editor.command(TO_PACK)
    assert "No loader to swap" in told(editor)


def test_swapping_back_says_what_would_not_work_there(editor, server):
    folder = server.base / "models" / "diffusion_models"
    assert convert(folder / "flux1-dev.safetensors", "-o", folder / "six bits.safetensors") == 0
    editor.build(
        text=("PrimitiveString", {"value": "mlp"}),
        loader=(LOADER[0], LOADER[1] | {"group_size": "32"}),
        packed=(LOADER[0], {"unet_name": "six bits.safetensors"}),
        linked=(LOADER[0], LOADER[1] | {"keep": ["text", 0]}),
        wan=(ENCODER, {"clip_name": "clip_l.safetensors", "clip_name2": "clip_g.safetensors", "type": "wan"}),
        inspect=("W6A8Inspect", MODEL),
    )
    editor.command(TO_STOCK)
    assert told(editor).splitlines()[-8:-1] == [
        "Swapped loader #2.",
        "Swapped packed #3.",
        "Left linked #4: its keep is linked or promoted, and the stock loader has no such input.",
        "Left wan #5: Load CLIP (Dual) has no type wan.",
        "Left inspect #6: ComfyUI has no loader to put in its place. Remove or replace it before you share.",
        "loader #2 loses group_size 32.",
        "six bits.safetensors needs ComfyUI 0.38 or later there.",
    ]


def test_an_app_keeps_its_input_when_the_pack_has_another_name_for_it(editor):
    editor.build(encoders=("DualCLIPLoader", {"type": "flux"}))
    saved = editor.js(SAVED)
    saved["extra"]["linearData"] = {"inputs": [[1, "clip_name1"]], "outputs": []}
    editor.open(saved, "app")
    editor.command(TO_PACK)
    assert [name for _, name in editor.js(SAVED)["extra"]["linearData"]["inputs"]] == ["clip_name"]
