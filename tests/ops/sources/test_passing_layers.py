"""Layers that are packed already: those that ComfyUI cannot load are decoded, and the others keep their markers."""

import json

import pytest
import torch
from source_support import UP, comfy_layer, converted, refusal, two_layers, under
from support import needs_host, needs_kitchen_oracle, save

from comfy_w6a8.ops.formats import W6A8, WEIGHT_ONLY, from_marker, marker_tensor
from comfy_w6a8.ops.sources import open_source, rename
from testbed.metrics import relative_error

SIX_BITS = pytest.param("w6a8", marks=needs_kitchen_oracle)
KEYS = "transformer_blocks.0.attn2.to_k"


def model_with(path, case, layer, weight, others=(), metadata=None):
    """Returns the file, and what kitchen decodes that layer to."""
    parts, decoded = comfy_layer(case, weight)
    state = two_layers(comfy_layer(case, torch.randn(64, 256))[0]) | under(layer, parts)
    return save(state | dict(others), path / "a.safetensors", metadata), decoded


@pytest.mark.parametrize("layer", ["img_in", f"model.diffusion_model.input_blocks.4.1.{KEYS}"])
@pytest.mark.parametrize("case", ["nvfp4", "w4a4", "w4a8", SIX_BITS])
def test_a_layer_whose_columns_comfyui_reads_is_decoded(tmp_path, capsys, case, layer):
    path, decoded = model_with(tmp_path, case, layer, torch.randn(64, 256))
    result = converted(path, tmp_path)
    assert [name for name in result if name.startswith(layer)] == [f"{layer}.weight"]
    assert relative_error(result[f"{layer}.weight"], decoded) < 0.003
    assert f"{UP}.comfy_quant" in result and "2 layers are" in capsys.readouterr().out
    assert not open_source(path).native


@pytest.mark.parametrize("case", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    ("layer", "shape", "has_bias"),
    [("txtfusion.projector", (1, 12), False), ("img_in", (64, 68), True), ("final_layer.linear", (12, 64), True)],
)
def test_padding_is_removed_where_comfyui_would_read_it(tmp_path, case, layer, shape, has_bias):
    bias = {f"{layer}.bias": torch.randn(shape[0])} if has_bias else {}
    path, decoded = model_with(tmp_path, case, layer, torch.rand(shape) + 0.5, bias)
    weight = converted(path, tmp_path)[f"{layer}.weight"]
    assert weight.shape == shape and relative_error(weight, decoded) < 0.003


def test_zero_columns_that_hide_the_true_shape(tmp_path, capsys):
    path, _ = model_with(tmp_path, "nvfp4", "img_in", torch.nn.functional.pad(torch.randn(64, 64), (0, 20)))
    assert "layer img_in: it ends in zeros" in refusal(path, capsys)


def test_a_layer_that_comfyui_builds_without_scales_is_decoded_in_any_format(tmp_path):
    parts, decoded = comfy_layer("int8 convrot", torch.randn(64, 256))
    path = save(two_layers(parts) | under("duration_head.fc", parts), tmp_path / "a.safetensors")
    source = open_source(path, target="int8")
    assert UP in source.stored and relative_error(source.tensors["duration_head.fc.weight"].read(), decoded) < 0.003


@pytest.mark.parametrize(
    ("case", "layer", "other", "config"),
    [
        ("int8 convrot", "img_in", None, None),
        ("nvfp4", "final_layer.linear", None, None),
        ("nvfp4", "time_in.in_layer", None, None),
        ("nvfp4", KEYS, None, {"transformer": {"cross_attention_dim": 256}}),
        ("nvfp4", f"input_blocks.5.1.{KEYS}", f"input_blocks.4.1.{KEYS}.weight", None),
        ("nvfp4", "txt_in", "transformer_blocks.0.img_mod.1.weight", None),
        ("nvfp4", "x_embedder", "noise_refiner.0.attention.k_norm.weight", None),
    ],
)
def test_a_packed_layer_that_comfyui_loads_well_stays(tmp_path, case, layer, other, config):
    others, metadata = {other: torch.ones(4, 4)} if other else {}, config and {"config": json.dumps(config)}
    source = open_source(model_with(tmp_path, case, layer, torch.randn(64, 256), others, metadata)[0], target="int8")
    assert layer in source.stored and source.native


def test_a_config_about_something_else_overrules_no_shape(tmp_path):
    path, _ = model_with(tmp_path, "nvfp4", KEYS, torch.randn(64, 256), metadata={"config": '{"vae": {}}'})
    assert KEYS not in open_source(path).stored


@pytest.mark.parametrize("family", ["flux1", "qwen_image", "z_image"])
def test_comfyui_recognises_a_model_that_had_nvfp4_on_every_linear(tmp_path, family):
    needs_host()
    from comfy.model_detection import detect_unet_config

    from testbed.families import FAMILIES

    state = FAMILIES[family].state()
    packed = dict(state)
    for name in (name for name, tensor in state.items() if name.endswith(".weight") and tensor.dim() == 2):
        packed |= under(name.removesuffix(".weight"), comfy_layer("nvfp4", state[name])[0])
    result = converted(save(packed, tmp_path / "a.safetensors"), tmp_path)
    assert detect_unet_config(packed, "") != detect_unet_config(state, "") == detect_unet_config(result, "")


def weight_only_model(folder, case):
    parts, _ = comfy_layer(case, torch.randn(64, 256))
    marker = json.loads(parts["comfy_quant"].numpy().tobytes()) | {WEIGHT_ONLY: True}
    return save(two_layers(parts) | {f"{UP}.comfy_quant": marker_tensor(marker)}, folder / "a.safetensors")


def test_a_format_holds_the_key_that_comfyui_reads():
    marker = {"format": W6A8.name, "full_precision_matrix_mult": True}
    stored = from_marker(marker)
    assert stored.weight_only and marker.items() <= stored.marker().items()
    assert stored.specs(64, 256)["comfy_quant"].shape == marker_tensor(stored.marker()).shape
    assert WEIGHT_ONLY not in from_marker({"format": W6A8.name, "params": {WEIGHT_ONLY: True}}).marker()


@pytest.mark.parametrize("case", ["nvfp4", "w4a8", SIX_BITS])
def test_a_weight_only_layer_passes_through_as_one(tmp_path, case):
    converted(weight_only_model(tmp_path, case), tmp_path)
    stored = open_source(tmp_path / "result.safetensors").stored
    assert [layer for layer in stored if stored[layer].format.weight_only] == [UP] and len(stored) == 2


@pytest.mark.parametrize(
    ("case", "stays"),
    [("int8 convrot", True), pytest.param("w6a8", True, marks=needs_kitchen_oracle), ("e4m3", False), ("int8", False)],
)
def test_a_decoded_layer_stays_weight_only_if_its_maker_ruled_out_the_same_rounding(tmp_path, case, stays):
    tensors = open_source(weight_only_model(tmp_path, case), target="w4a8").tensors
    assert [name for name, entry in tensors.items() if entry.weight_only] == [f"{UP}.weight"] * stays
    assert rename.fuse(list(tensors.values())).weight_only == stays
