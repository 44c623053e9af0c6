"""Sources cross the bus as they are stored, on several threads, and give what the CPU's decoders give."""

import pytest
import torch
from source_support import UP, comfy_layer, under, write_gguf
from support import DEVICE, needs_gpu, save, toy_model

from comfy_w6a8.ops.convert import pipeline
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.files import transfer
from comfy_w6a8.ops.formats import OwnFormat
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import open_source
from testbed.metrics import relative_error

pytestmark = needs_gpu


@pytest.fixture(params=["BF16", "plain FP8", "e4m3", "int8 rows", "int8 convrot", "GGUF"])
def source(request, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_CHUNK", 300_000)  # several to a weight, and a short one
    state, kind = toy_model(blocks=4, width=1024), request.param
    if kind == "GGUF":
        write_gguf(tmp_path / "a.gguf", state)
        return open_source(tmp_path / "a.gguf")
    for name in [name for name, tensor in state.items() if tensor.dim() == 2 and kind != "BF16"]:
        parts = (
            {"weight": state[name].to(torch.float8_e4m3fn)} if "plain" in kind else comfy_layer(kind, state[name])[0]
        )
        state |= under(name.removesuffix(".weight"), parts)
    return open_source(save(state, tmp_path / "a.safetensors"))


def results(source):
    tensors = Conversion(source, make_plan(source, Options()), Options()).tensors()
    return [(name, tensor.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, tensor in tensors]


def test_a_weight_is_decoded_there(source):
    weight = source.tensors[f"{UP}.weight"]
    assert (
        weight.read(DEVICE).is_cuda and relative_error(weight.read(DEVICE).cpu().float(), weight.read().float()) < 2e-4
    )


def test_threads_change_neither_the_result_nor_its_order(source, monkeypatch):
    fast = results(source)
    monkeypatch.setattr(pipeline, "_ON_GPU", pipeline._ON_GPU._replace(threads=1, tensors_behind=1))
    assert results(source) == fast
    assert [name for name, _ in fast] == list(make_plan(source, Options()).specs(source))


def test_a_card_too_full_for_a_whole_weight_says_so_and_goes_on(source, monkeypatch, warnings_said):
    def encode(chosen, weight, task, real=OwnFormat.encode):
        if weight.is_cuda:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(chosen, weight, task)

    expected = results(source)
    monkeypatch.setattr(OwnFormat, "encode", encode)
    assert results(source) == expected and "too full" in warnings_said()[0]
