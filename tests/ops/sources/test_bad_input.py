"""Bad input gets one line with the file, the cause and the remedy, and leaves the output folder as it was."""

import json
import os
import sys

import pytest
import torch
from source_support import DOWN, UP, checkpoint, comfy_layer, fixture_layer, sharded, two_layers, under, write_gguf
from support import convert, save, toy_model

from comfy_w6a8 import kernels
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import marker_tensor
from comfy_w6a8.ops.quantize import quantizer

INT6 = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 6, "group_size": 32}}}}


@pytest.fixture
def refused(tmp_path, capsys):
    def check(source, *words, flags=(), code=1):
        output = tmp_path / "out" / "earlier.safetensors"
        output.parent.mkdir(exist_ok=True)
        output.write_bytes(b"earlier")
        assert convert(source, "-o", output, "--force", *flags) == code
        (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
        assert all(word in message for word in words), message
        assert code == 2 or str(source.parent if source.is_file() else source) in message
        assert "Error:" not in message and message.endswith(".") and ". " in message  # ours, with a remedy
        assert list(output.parent.iterdir()) == [output] and output.read_bytes() == b"earlier"

    return check


def without(state, *names):
    return {name: tensor for name, tensor in state.items() if name not in names}


WRITERS = {
    "a.safetensors": lambda path: save(toy_model(), path),
    "a.gguf": lambda path: write_gguf(path, toy_model()),
    "a.ckpt": lambda path: torch.save(toy_model(), path),
}


@pytest.mark.parametrize("length", [100, -100])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_download(tmp_path, refused, name, length):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:length])
    refused(path, name, "cut short", "Download")


@pytest.mark.parametrize("name", [*WRITERS, "model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html><title>Sign in</title>", "web page"),
        (b"\xef\xbb\xbf<html>{", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b"", "empty"),
        (bytes(4096), "not finished"),
    ],
    ids=["page", "page with BOM", "pointer", "empty", "zeros"],
)
def test_a_stand_in_for_a_model(tmp_path, refused, name, content, cause):
    (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, name, cause)


def test_an_error_page_in_json_is_quoted(tmp_path, refused):
    (tmp_path / "a.safetensors").write_text('{"error":"Unauthorized"}')
    refused(tmp_path / "a.safetensors", "Unauthorized")


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard(tmp_path, refused, index):
    (sharded(tmp_path / "m", toy_model(), 3, index) / "model-00002-of-00003.safetensors").unlink()
    refused(tmp_path / "m", "model-00002-of-00003.safetensors is missing")


def test_shards_that_do_not_belong_together(tmp_path, refused):
    first, second = sorted(sharded(tmp_path / "m", toy_model()).glob("*.safetensors"))
    save({"other": torch.ones(1)}, second)
    refused(tmp_path / "m", "does not hold")
    second.write_bytes(first.read_bytes())
    refused(tmp_path / "m", "twice")
    second.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path / "m", second.name, "Git LFS")


@pytest.mark.parametrize("form", ["../{}", "..\\{}", "sub/../../{}", "{root}/{}", "C:{}", "\\\\?\\C:\\{}", ".. /{}"])
def test_shard_names_cannot_leave_their_folder(tmp_path, refused, form):
    state = toy_model()
    save(state, tmp_path / "outside.safetensors")
    (tmp_path / "m" / "sub").mkdir(parents=True)
    places = dict.fromkeys(state, form.format("outside.safetensors", root=tmp_path))
    (tmp_path / "m" / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    refused(tmp_path / "m", "outside its folder")


@pytest.mark.parametrize(
    ("case", "part"),
    [
        *((case, "weight_scale") for case in ("e4m3", "mxfp8", "int8", "int8 convrot", "nvfp4", "w4a4")),
        ("nvfp4", "weight_scale_2"),
        ("w4a8", "weight_s_channel"),
        ("e4m3", "weight"),
        ("int8 convrot", "comfy_quant"),
        ("nvfp4", "comfy_quant"),
    ],
)
def test_a_missing_or_misshapen_part_of_a_comfy_layer(tmp_path, refused, case, part):
    state = two_layers(comfy_layer(case, torch.randn(128, 256))[0])
    refused(save(without(state, f"{UP}.{part}"), tmp_path / "a.safetensors"), f"layer {UP}", part, "missing")
    state[f"{UP}.{part}"] = torch.ones(3, 5, dtype=torch.int16 if part == "weight" else state[f"{UP}.{part}"].dtype)
    refused(save(state, tmp_path / "a.safetensors"), f"layer {UP}")


def test_a_missing_legacy_scale(tmp_path, refused):
    state = toy_model(dtype=torch.float8_e4m3fn) | {"scaled_fp8": torch.zeros(0)}
    refused(save(state, tmp_path / "a.safetensors"), "every scale is missing")
    state["blocks.1.up.scale_weight"] = torch.tensor(0.01)
    refused(save(state, tmp_path / "a.safetensors"), f"layer {UP}", "scale is missing")


@pytest.mark.parametrize("part", ["weight_scale", "weight_shape", "weight_packed"])
def test_a_missing_part_of_a_packed_layer(tmp_path, refused, part):
    pytest.importorskip("compressed_tensors")
    state = without(two_layers(fixture_layer("padded_int6")[0]), f"{DOWN}.{part}")
    refused(checkpoint(tmp_path / "m", state, INT6), f"layer {DOWN}", "missing")


def six_bit_group(**changes):
    return INT6 | {"config_groups": {"a": {"weights": {"num_bits": 6, "group_size": 32} | changes}}}


@pytest.mark.parametrize(
    ("fixture", "scheme", "cause"),
    [
        ("padded_int6", None, "config.json"),
        ("modelopt", None, "config.json"),
        ("padded_int6", six_bit_group(num_bits=4), "packing is unknown"),
        ("padded_int6", six_bit_group(group_size=64), "does not fit"),
        ("padded_int6", six_bit_group(symmetric=False), "weight_zero_point is missing"),
        ("padded_int6", {"quant_method": "compressed-tensors"}, "incomplete"),
        (
            "padded_int6",
            INT6 | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
            "transforms activations",
        ),
        ("awq", {"quant_method": "gptq"}, "'gptq'"),
        ("awq", {"quant_method": "awq", "version": "gemv"}, "gemv"),
    ],
)
def test_a_config_that_does_not_explain_the_tensors(tmp_path, refused, fixture, scheme, cause):
    pytest.importorskip("compressed_tensors")
    refused(checkpoint(tmp_path / "m", two_layers(fixture_layer(fixture)[0]), scheme), cause)


def test_a_config_that_is_not_json(tmp_path, refused):
    folder = checkpoint(tmp_path / "m", two_layers(fixture_layer("modelopt")[0]), None)
    (folder / "config.json").write_text('{\n"a": 1,,}')
    refused(folder, "config.json", "line 2")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"comfy_quant": marker_tensor({"format": "int2_future"})}, "int2_future"),
        ({"weight": torch.ones(512, 1, dtype=torch.uint8), "weight.absmax": torch.ones(16)}, "unknown packing"),
        (comfy_layer("int8", torch.ones(512, 256))[0] | {"weight_offset": torch.ones(1)}, "weight_offset"),
    ],
)
def test_an_unknown_packing_never_passes_through(tmp_path, refused, parts, cause):
    refused(save(toy_model() | under(UP, parts), tmp_path / "a.safetensors"), f"layer {UP}", cause)


def test_an_unknown_gguf_text_model(tmp_path, refused):
    write_gguf(tmp_path / "a.gguf", {"token_embd.weight": torch.ones(4, 32)}, "mamba")
    refused(tmp_path / "a.gguf", "'mamba'", "safetensors")


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("name", ["blocks.1.down.weight", "out.weight", "blocks.1.up.bias"])
def test_weights_that_are_not_numbers(tmp_path, refused, name, dtype, value):
    state = toy_model(dtype=torch.float32)
    state[name].view(-1)[-7] = value
    path = save({key: tensor.to(dtype) for key, tensor in state.items()}, tmp_path / "a.safetensors")
    refused(path, f"layer {name.rpartition('.')[0]}:", "NaN or infinite")


def test_nan_in_a_bundled_clip_is_only_a_warning(tmp_path, warnings_said):
    state = toy_model() | {"conditioner.embedders.0.layers.11.fc1.bias": torch.full((4,), torch.nan)}
    assert convert(save(state, tmp_path / "a.safetensors"), "-o", tmp_path / "out") == 0
    assert "layers.11.fc1" in warnings_said()[0]


LORA = {f"blocks.{i}.up.lora_{side}.weight": torch.ones(64, 64) for i in range(2) for side in "AB"}
KOHYA = {f"lora_unet_blocks_0_up.{part}": torch.ones(64, 64) for part in ("lora_up.weight", "lora_down.weight")}
VAE = {f"decoder.mid_block.attentions.0.to_{x}.weight": torch.ones(64, 64) for x in "qkv"}
VAE["decoder.conv_in.weight"] = torch.ones(64, 64, 3, 3)


@pytest.mark.parametrize(
    ("state", "cause"), [(LORA, "a LoRA"), (KOHYA, "a LoRA"), (VAE, "a VAE"), ({"a": torch.ones(4)}, "no layer to")]
)
def test_something_other_than_a_model(tmp_path, refused, state, cause):
    refused(save(state, tmp_path / "a.safetensors"), cause)


def test_a_bad_regex_and_one_that_keeps_everything(tmp_path, refused):
    path = save(toy_model(), tmp_path / "a.safetensors")
    refused(path, "'*.up'", "not a regular expression", flags=("--keep", "*.up"), code=2)
    refused(path, "no layer to quantize", flags=("--keep", "."))


def test_a_pickle_that_names_code_is_not_run(tmp_path, refused):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(toy_model() | {"extra": Marker()}, tmp_path / "a.ckpt")
    refused(tmp_path / "a.ckpt", "would run code", "mkdir")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "parts",
    [
        {"weight_packed": torch.ones(64, 48, dtype=torch.uint8), "weight_scale": torch.ones(64, 2, dtype=torch.uint8)},
        {"weight": torch.ones(64, 64), "weight_scale": torch.ones(64, 2)},
    ],
    ids=["mxfp6", "not compressed"],
)
def test_a_sound_file_of_an_unknown_kind_is_not_called_damaged(tmp_path, capsys, parts):
    groups = {"a": {"weights": {"num_bits": 6, "type": "float", "group_size": 32}}}
    folder = checkpoint(tmp_path, two_layers(parts), {"quant_method": "compressed-tensors", "config_groups": groups})
    assert convert(folder, "--dry-run") == 1
    message = capsys.readouterr().err
    assert "original instead" in message and "Download" not in message


def test_a_missing_library_is_named(tmp_path, refused, monkeypatch):
    write_gguf(tmp_path / "a.gguf", toy_model())
    monkeypatch.setitem(sys.modules, "gguf", None)
    refused(tmp_path / "a.gguf", "pip install gguf")


def test_no_shard_is_ever_the_output(tmp_path, capsys):
    shard = sharded(tmp_path / "m", toy_model()) / "model-00002-of-00002.safetensors"
    before = shard.read_bytes()
    assert convert(tmp_path / "m", "-o", shard, "--force") == 1
    assert "the source itself" in capsys.readouterr().err and shard.read_bytes() == before


def test_names_in_a_file_cannot_steer_the_terminal(tmp_path, refused):
    state = toy_model() | {"\x1b[2J\n.weight": torch.ones(4, 4, dtype=torch.uint8)}
    refused(save(state, tmp_path / "a.safetensors"), r"layer \x1b[2J\n:")


def test_quantizing_goes_on_in_smaller_pieces_when_memory_runs_out(monkeypatch, warnings_said):
    weight, fit_groups, ticks, room = torch.randn(301, 256), kernels.fit_groups, [], 40
    wanted, _ = quantizer.quantize(weight)

    def cramped(rotated, *arguments):
        if len(rotated) > room:
            raise torch.OutOfMemoryError
        return fit_groups(rotated, *arguments)

    monkeypatch.setattr(kernels, "fit_groups", cramped)
    packed, _ = quantizer.quantize(weight, tick=ticks.append)
    assert all(map(torch.equal, packed[:3], wanted[:3]))
    assert sum(ticks) == weight.numel() and len(ticks) > 301 / 40
    assert ["smaller pieces" in warning for warning in warnings_said()] == [True]
    room = 0
    with pytest.raises(W6A8Error, match="--device cpu"):
        quantizer.quantize(weight)
