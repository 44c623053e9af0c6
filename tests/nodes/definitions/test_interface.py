"""What saved workflows, the frontend and ComfyUI-Manager see of the nodes."""

import json
import re
import subprocess
import sys

import pytest
from support import convert, needs_host

needs_host()

from host_support import run, stock_model

from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.extension import NODES
from comfy_w6a8.ops import W6A8Error
from testbed import ROOT

QUANTIZE = "group_size effort keep include portable"
# Saved workflows hold widget values by position. A new input goes at the end of its line, and is optional.
RELEASED = {
    "W6A8ModelLoader": (f"unet_name! {QUANTIZE}", "MODEL"),
    "W6A8TextEncoderLoader": (f"clip_name! type! clip_name2 clip_name3 clip_name4 weight_only {QUANTIZE}", "CLIP"),
    "W6A8CheckpointLoader": (f"ckpt_name! weight_only {QUANTIZE}", "MODEL CLIP VAE"),
    "W6A8QuantizeModel": (f"model! {QUANTIZE} budget calibration after", "MODEL"),
    "W6A8QuantizeTextEncoder": (f"clip! weight_only {QUANTIZE} budget calibration after", "CLIP"),
    "W6A8Apply": ("model clip file weight_only", "MODEL CLIP"),
    "W6A8Save": ("filename_prefix! model clip", ""),
    "W6A8LoraLoader": ("lora_name! strength_model! strength_clip! model clip", "MODEL CLIP"),
    "W6A8Calibrate": ("name! model clip", "MODEL CLIP"),
    "W6A8Inspect": ("model clip after rank_formats save_report", "STRING"),
    "W6A8Compare": ("model_a model_b conditioning latent clip_a clip_b text steps seed", "STRING"),
}
EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))


def test_node_ids_inputs_and_their_order_are_pinned():
    found = {}
    for node in NODES:
        inputs = node.INPUT_TYPES()
        names = [f"{name}!" for name in inputs["required"]] + list(inputs.get("optional", ()))
        found[node.define_schema().node_id] = (" ".join(names), " ".join(node.RETURN_TYPES))
    for node_id, (inputs, outputs) in RELEASED.items():
        now, added = found[node_id][0][: len(inputs)], found[node_id][0][len(inputs) :]
        assert (now, found[node_id][1]) == (inputs, outputs)
        assert re.fullmatch(r"( \w+)*", added), f"{node_id} has a new input that is not optional"


@pytest.mark.parametrize(
    ("node_id", "shown"),
    [
        ("W6A8ModelLoader", "unet_name format calibrate"),
        ("W6A8CheckpointLoader", "ckpt_name format calibrate"),
        ("W6A8TextEncoderLoader", "clip_name type clip_name2"),
        ("W6A8VAELoader", "vae_name format"),
    ],
)
def test_a_loader_shows_at_most_four_inputs(node_id, shown):
    (declared,) = (node.INPUT_TYPES() for node in NODES if node.define_schema().node_id == node_id)
    inputs = declared["required"] | declared["optional"]
    assert [name for name, (_, options) in inputs.items() if not options.get("advanced")] == shown.split()


@pytest.mark.parametrize("node", NODES)
def test_a_node_explains_itself(node):
    schema = node.define_schema()
    assert schema.category == "W6A8" and schema.description and schema.search_aliases
    assert all(entry.tooltip for entry in schema.inputs)
    assert (ROOT / "web" / "docs" / f"{schema.node_id}.md").read_text().startswith(f"# {schema.display_name}\n")
    assert any(f'"type": "{schema.node_id}"' in path.read_text() for path in EXAMPLES)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_can_be_shared(path):
    nodes = json.loads(path.read_bytes())["nodes"]
    assert any(node["type"] == "MarkdownNote" for node in nodes)
    assert {node["properties"]["cnr_id"] for node in nodes if node["type"].startswith("W6A8")} == {"comfy-w6a8"}
    assert not re.search(r'"(/|~|\w:[\\/]|\\\\)', path.read_text())


@pytest.mark.parametrize(
    "name",
    [
        "../../x",
        "a/../../../x",
        "{outside}/x",
        "link/x",
        "..",
        ".",
        "",
        "../",
        "..\\..\\x",
        "C:\\x",
        "a\0b",
        "x:stream",
        "n" * 300,
    ],
)
def test_save_stays_in_the_output_folder(folders, name):
    outside, root = folders / "outside", folders / "output" / "diffusion_models"
    outside.mkdir()
    root.mkdir(parents=True)
    (root / "link").symlink_to(outside, target_is_directory=True)
    with pytest.raises(W6A8Error, match="file name"):
        run(W6A8Save, model=stock_model(), filename_prefix=name.format(outside=outside))
    assert not [path for path in folders.rglob("*") if path.is_file()]


def test_save_takes_subfolders_and_any_script(folders):
    saved = run(W6A8Save, model=stock_model(), filename_prefix="mine/模型 é")["text"]
    assert saved == ["diffusion_models/mine/模型 é_00001_.safetensors"]
    assert (folders / "output" / saved[0]).is_file()


def test_doctor_gives_every_backend_a_state(capsys):
    assert convert("--doctor", "--device", "cpu") == 0
    printed = capsys.readouterr().out
    assert "cuda: unavailable: it needs an NVIDIA GPU" in printed and "eager: works" in printed
    assert re.search(r"comfy-w6a8: \d", printed) and re.search(r"comfy-kitchen: \d", printed)


@pytest.mark.slow
def test_loading_the_pack_leaves_the_gpu_and_heavy_libraries_alone():
    script = """
import asyncio, sys, torch
from testbed import comfyui
comfyui.start()
import comfy_api.latest, comfy_w6a8
before, torch.cuda._lazy_init = set(sys.modules), None
asyncio.run(comfy_w6a8.comfy_entrypoint())
print(*set(sys.modules) - before)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout.split()
    assert "comfy_w6a8.nodes.definitions.loaders" in loaded
    unwanted = ("comfy_w6a8.kernels.cuda", "comfy_w6a8.kernels.triton", "gguf", "compressed_tensors", "diffusers")
    assert not [name for name in loaded if name.startswith(unwanted)]
