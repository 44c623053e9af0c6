"""What a user is told about a file before sharing a workflow with people who lack the pack."""

import pytest
import torch
from source_support import checkpoint, comfy_layer, fixture_layer, sharded, two_layers
from support import convert, needs_host, save, toy_model

needs_host()

from comfy_w6a8.nodes.inspection.stock_support import stock_problem
from testbed.random_models import randomise, t5_module

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("case", ["e4m3", "int8 convrot"])
def test_comfyuis_own_formats_load(tmp_path, case):
    parts, _ = comfy_layer(case, torch.randn(256, 256))
    assert stock_problem(save(two_layers(parts), tmp_path / "model.safetensors")) == ""


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_plain_weights_load(tmp_path, dtype):
    assert stock_problem(save(toy_model(dtype=dtype), tmp_path / "model.safetensors")) == ""


def test_fp8_with_scales_loads_only_with_comfyuis_marker(tmp_path):
    state = two_layers({"weight": torch.randn(256, 256).to(FP8), "scale_weight": torch.tensor(0.5)})
    assert stock_problem(save(state | {"scaled_fp8": torch.zeros(2).to(FP8)}, tmp_path / "marked.safetensors")) == ""
    assert "scaled FP8" in stock_problem(save(state, tmp_path / "bare.safetensors"))


@pytest.mark.parametrize(("format", "problem"), [("w6a8", "needs ComfyUI 0.38 or later there"), ("int8", "")])
def test_the_packs_own_files_name_the_comfyui_that_they_need(tmp_path, format, problem):
    source, result = save(toy_model(), tmp_path / "model.safetensors"), tmp_path / "result.safetensors"
    assert convert(source, "-o", result, "--format", format) == 0
    assert stock_problem(result) == problem


def test_an_encoder_that_stock_would_misread_needs_the_pack(tmp_path):
    small = t5_module("t5_config_base.json", num_layers=1, vocab_size=64)
    source, result = save(randomise(small, torch.bfloat16), tmp_path / "t5.safetensors"), tmp_path / "out.safetensors"
    assert convert(source, "-o", result, "--format", "int8") == 0
    assert "only the W6A8 loaders" in stock_problem(result)


def test_an_encoder_in_plain_fp8_loads(tmp_path):
    small = t5_module("t5_config_base.json", num_layers=1, vocab_size=64)
    assert stock_problem(save(randomise(small, FP8), tmp_path / "t5.safetensors")) == ""


def test_shards_do_not_load(tmp_path):
    sharded(tmp_path, toy_model())
    assert "shards" in stock_problem(next(tmp_path.rglob("*.index.json")))


def test_another_programs_packing_does_not_load(tmp_path):
    scheme = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
    checkpoint(tmp_path, two_layers(fixture_layer("awq")[0]), scheme)
    assert "AWQ INT4" in stock_problem(tmp_path / "model.safetensors")
