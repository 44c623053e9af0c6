"""A layer that is not made narrower stays as it is stored."""

import json

import pytest
import torch
from safetensors.torch import load_file
from source_support import UP, converted, under, write_gguf
from support import convert, save, toy_model

from comfy_w6a8.ops.formats import INT8, dense_weight, marker_tensor, parse_marker
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.sources import open_source
from testbed import stored_weights
from testbed.metrics import relative_error

FP8 = torch.float8_e4m3fn


def int8(weight, rotation=64):
    return INT8(0, rotation).encode(weight, Task("", "fast", weight.device)).tensors


def legacy_fp8(weight):
    parts = stored_weights.scaled_fp8(weight)
    return {"weight": parts["weight"], "scale_weight": parts["weight_scale"].reshape(1)}


WRITERS = {
    "INT8": int8,
    "FP8": stored_weights.scaled_fp8,
    "legacy FP8": legacy_fp8,
    "plain FP8": lambda weight: {"weight": weight.to(FP8)},
    "plain e5m2": lambda weight: {"weight": weight.to(torch.float8_e5m2)},
}


def source_of(folder, write, width=256):
    state = toy_model(width=width)
    for name in [name for name, tensor in state.items() if tensor.dim() == 2]:
        state |= under(name.removesuffix(".weight"), write(state[name]))
    return save(state, folder / "a.safetensors")


def nbytes(state):
    return sum(tensor.nbytes for tensor in state.values())


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "flags",
    [("--keep", "up"), ("--keep", "."), ("--budget", "1GB"), ("--vram", "80GB"), ("--format", "int8")],
    ids=" ".join,
)
def test_no_option_makes_8_bits_wider(tmp_path, kind, flags):
    source = source_of(tmp_path, WRITERS[kind])
    assert nbytes(converted(source, tmp_path, *flags)) < 1.02 * nbytes(load_file(source))  # INT8 has a scale a row
    assert convert(source, "--verify", tmp_path / "result.safetensors") == 0


@pytest.mark.parametrize("kind", WRITERS)
def test_a_kept_layer_has_its_codes_and_its_values(tmp_path, kind):
    source = source_of(tmp_path, WRITERS[kind])
    result = converted(source, tmp_path, "--keep", "up")
    before, after = (state[f"{UP}.weight"] for state in (load_file(source), result))
    assert before.dtype == after.dtype and torch.equal(before.view(torch.uint8), after.view(torch.uint8))
    assert "blocks.0.down.weight_s_rel" in result

    values = dense_weight(UP, open_source(tmp_path / "result.safetensors").by_layer()[UP]).read()
    assert torch.equal(values, open_source(source).tensors[f"{UP}.weight"].read())


def test_a_width_without_a_rotation_of_64_stays_int8(tmp_path):
    source = source_of(tmp_path, lambda weight: int8(weight, 16), width=160)  # 3360 is 32 times an odd number too
    result = converted(source, tmp_path)
    assert parse_marker(result[f"{UP}.comfy_quant"]) == INT8(0, 16).marker()
    assert "blocks.0.down.weight_s_rel" in result and nbytes(result) < nbytes(load_file(source))


def test_a_layer_that_comfyui_cannot_load_with_a_marker_is_decoded(tmp_path):
    state = {
        name: tensor.to(FP8) for name, tensor in (toy_model() | {"pos_embedding.weight": torch.randn(9, 64)}).items()
    }
    result = converted(save(state, tmp_path / "a.safetensors"), tmp_path)
    assert result["pos_embedding.weight"].dtype == result["blocks.0.norm.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 6), ("Q8_0", 8)])
def test_a_budget_gives_gguf_no_more_bits_than_it_had_or_would_get_without_one(tmp_path, kind, bits):
    write_gguf(tmp_path / "a.gguf", toy_model(), kind=kind)
    converted(tmp_path / "a.gguf", tmp_path, "--budget", "1GB")
    assert [held.format.bits for held in open_source(tmp_path / "result.safetensors").stored.values()] == [bits] * 4


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize("flags", [(), ("--format", "int8"), ("--keep", "up")])
def test_an_int8_marker_with_no_format_gives_what_the_usual_one_gives(tmp_path, flags, in_header):
    source = source_of(tmp_path, int8)
    state, expected = load_file(source), converted(source, tmp_path, *flags)
    layers = [name.removesuffix(".comfy_quant") for name in state if name.endswith(".comfy_quant")]
    marker = {"convrot": True, "convrot_groupsize": 64, "per_row": True}
    for layer in layers:
        state[f"{layer}.weight_scale"] = state[f"{layer}.weight_scale"].flatten()
        state[f"{layer}.comfy_quant"] = marker_tensor(marker)
    header = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, marker)})} if in_header else None
    state = {name: tensor for name, tensor in state.items() if not (in_header and name.endswith(".comfy_quant"))}

    result = converted(save(state, tmp_path / "b.safetensors", header), tmp_path, *flags)
    assert result.keys() == expected.keys()
    for name, tensor in expected.items():
        if name.endswith(".comfy_quant"):
            assert parse_marker(result[name]).items() >= parse_marker(tensor).items()
        else:
            assert result[name].shape == tensor.shape and not relative_error(result[name].float(), tensor.float())
