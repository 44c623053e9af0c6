"""What is compiled while a model is read, and what is said of layers that have no kernel."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, needs_gpu, needs_host

needs_host()

import comfy.model_patcher
from dispatch_support import forget_choices

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, codec, selftest
from comfy_w6a8.kernels.cuda import builds, nvrtc
from comfy_w6a8.kernels.types import DispatchKey
from comfy_w6a8.nodes.layers.kinds import from_tensors
from comfy_w6a8.nodes.layers.warm_up import start_compiling
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.ops.formats import marker_tensor
from testbed.metrics import relative_error

pytestmark = pytest.mark.usefixtures("unforced")

BF16, CARD = torch.bfloat16, torch.device("cuda", 0)
SIX_BITS, FP8 = SimpleNamespace(bits=6, rotation=256), SimpleNamespace(bits=8, rotation=0)


@pytest.fixture
def compiled_for(monkeypatch):
    """Each source and its options, in the order of compiling, on an RTX 40 that no call may use."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GeForce RTX 4070")
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    monkeypatch.setattr(builds.driver, "library", None)

    def compile_for(shapes, device=CARD):
        compiled, has_returned = [], threading.Event()
        monkeypatch.setattr(nvrtc, "cubin", lambda *build: has_returned.wait(2) and compiled.append(build))
        with ThreadPoolExecutor(1) as compilers:
            monkeypatch.setattr(builds, "_compilers", compilers)
            monkeypatch.setattr(builds, "_builds", {})
            start_compiling(device, shapes)
            has_returned.set()
            compilers.submit(int).result()
        return compiled

    return compile_for


def test_the_search_comes_first_and_nothing_is_compiled_in_vain(compiled_for):
    compiled = compiled_for([(SIX_BITS, 9216, 3072, BF16), (SIX_BITS, 3072, 15360, BF16), (FP8, 64, 20480, BF16)] * 50)
    sources = [source for source, _ in compiled]
    assert sources[0] == "search" and {"prepare", "gemv", "gemm_mma", "dequant_gemm", "qk_rope"} <= set(sources)
    assert len(set(map(repr, compiled))) == len(compiled)
    assert not any("wgmma" in source or {"-DLONG_ROWS=1", "-DBITS=4"} & set(options) for source, options in compiled)


def test_long_rows_get_their_build(compiled_for):
    compiled = compiled_for([(SIX_BITS, 6144, 24576, BF16), (SIX_BITS, 6144, 6144, BF16)])
    assert any("-DLONG_ROWS=1" in options for _, options in compiled)


def test_nothing_is_compiled_without_a_card_or_a_rotated_layer(compiled_for):
    assert not compiled_for([(SIX_BITS, 512, 512, BF16)], torch.device("cpu"))
    assert not compiled_for([(FP8, 512, 512, BF16), (SimpleNamespace(bits=8, rotation=16), 3360, 3360, BF16)])


@pytest.mark.parametrize("rows", [1, 300])
def test_an_int8_layer_of_boogus_width_is_right_and_its_path_is_said(rows, warnings_said, folders):
    dense, x = torch.randn(256, 3360), torch.randn(rows, 3360).to(DEVICE, BF16)
    rotated = codec.rotate(dense, 16)
    scales = rotated.abs().amax(dim=1, keepdim=True) / 127
    marker = marker_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16})
    stored = {"weight": (rotated / scales).round().to(torch.int8), "weight_scale": scales, "comfy_quant": marker}
    model = torch.nn.Sequential(from_tensors(stored, dense.shape, None, BF16, False))

    take_over(comfy.model_patcher.ModelPatcher(model, DEVICE, torch.device("cpu")))
    assert relative_error(model.to(DEVICE)(x).cpu(), x.float().cpu() @ dense.t()) < 0.02
    (warning,) = warnings_said()
    assert "rotation of 16, so ComfyUI runs 1 of" in warning


@needs_gpu
def test_a_first_pass_needs_no_build_that_was_not_started(monkeypatch, tmp_path):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))
    monkeypatch.setattr(builds, "_builds", {})
    builds.load.cache_clear()
    forget_choices()
    start_compiling(DEVICE, [(SIX_BITS, 264, 512, BF16), (SIX_BITS, 264, 16640, BF16)])
    started = set(builds._builds)

    kernels.fit_groups(torch.randn(4, 256, device=DEVICE), torch.ones(1, 4, device=DEVICE), 16)
    key = DispatchKey(DEVICE, BF16)
    for k in (512, 16640):
        weight = selftest.random_weight(key, 264, k)
        kernels.dequantize(weight)
        for m in (1, 77, 2000):
            kernels.linear(selftest.normal(key, m, k), weight, None, Fusion("rms_norm", eps=1e-6))
    assert started and set(builds._builds) == started
