"""Every kernel that runs on this machine against eager. `test_compile` runs this file in Triton's interpreter too."""

import os

import pytest
import torch
from support import DEVICE, needs_gpu, relative_error

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, Packed, codec, dispatch, eager
from comfy_w6a8.kernels.cuda.linear import _plan
from comfy_w6a8.kernels.selftest import random_weight
from comfy_w6a8.kernels.types import DispatchKey

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter has no BF16.
DTYPES = [torch.float16, torch.float32] if INTERPRETED else [torch.bfloat16, torch.float16, torch.float32]
KIND = DispatchKey(DEVICE, DTYPES[0])
BACKENDS = dispatch.survey(KIND)[0]
KERNELS = [name for backend in BACKENDS.values() for name in backend.linear_kernels(KIND)]
OWN = [name for name in BACKENDS if name not in ("eager", "kitchen")]
# Outputs are rounded to their type, and a rotation in TF32 or BF16 moves some activations by one INT8 step.
TOLERANCE = {"eager": 0.005, "cuda": 0.005, "triton": 0.008, "kitchen": 0.02}


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    if INTERPRETED:  # there the first-use check takes longer than all these tests, which compare with eager too
        monkeypatch.setattr("comfy_w6a8.kernels.selftest.check_linear", lambda kernel, kind: None)
    return request.param


def check(kernel, x, weight, bias=None, fusion=None, slack=1):
    if kernel in ("kitchen", "cuda/fused-wgmma") and weight.rotation != 256:
        pytest.skip("it is offered for rotation 256 only")
    if kernel == "kitchen" and x.dtype == torch.float16:
        pytest.skip("comfy-kitchen's rotation overflows in FP16, so the first-use check rejects it")
    before = kernels.calls[kernel]
    with kernels.use_backend(kernel):
        got = kernels.linear(x, weight, bias, fusion)
    with kernels.use_backend("eager"):
        wide = fusion and Fusion(*(part.float() if torch.is_tensor(part) else part for part in fusion))
        expected = kernels.linear(x.float(), weight, bias, wide)
    assert (got.shape, got.dtype) == (expected.shape, x.dtype)
    if x.numel():
        assert kernels.calls[kernel] > before
        worst = ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max()
        assert worst < slack * TOLERANCE[kernel.partition("/")[0]]


def normal(*shape, dtype=DTYPES[0]):
    return torch.randn(shape, device=DEVICE).to(dtype)


def layer(n, k, group_size=16, float_scales=False):
    return random_weight(KIND._replace(rotation=64 if k % 256 else 256, float_scales=float_scales), n, k, group_size)


def test_every_row_count_up_to_130(kernel):
    weight, bias = layer(136, 256), normal(136) * 0.01
    for m in (0, 1, 33, 130) if INTERPRETED else range(131):
        check(kernel, normal(m, 256), weight, bias)


@pytest.mark.parametrize("k", [64, 640, 2432, 2688, 768])
@pytest.mark.parametrize("n", [77, 264])
def test_odd_shapes(kernel, n, k):
    for m in (5,) if INTERPRETED else (1, 19, 70, 259):
        check(kernel, normal(m, k), layer(n, k), normal(n) * 0.01)


@needs_gpu
@pytest.mark.parametrize("shape", [(1100, 5376, 1024), (4096, 3000, 512), (700, 20000, 256), (130, 264, 28672)])
def test_many_tiles_and_long_rows(kernel, shape):
    m, n, k = shape
    check(kernel, normal(m, k), layer(n, k), normal(n) * 0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_activation_types(kernel, dtype):
    check(kernel, normal(40, 512, dtype=dtype), layer(136, 512), normal(136, dtype=dtype) * 0.01)


@pytest.mark.parametrize(("group_size", "float_scales"), [(32, False), (48, False), (64, False), (32, True)])
def test_group_sizes_and_float_scales(kernel, group_size, float_scales):
    if float_scales and kernel.startswith(("cuda/fused", "cuda/gemv")):
        pytest.skip("kernels that decode in registers are not offered for float32 scales")
    for m in (9,) if INTERPRETED else (1, 9):
        check(kernel, normal(m, 3072), layer(72, 3072, group_size, float_scales))


def test_input_ranks_and_strides(kernel):
    weight = layer(72, 256)
    unaligned = normal(1025)[1:].view(4, 256)
    for x in (
        normal(256),
        normal(2, 3, 256),
        normal(2, 1, 3, 256),
        normal(256, 6).t(),
        normal(3, 512)[:, ::2],
        unaligned,
    ):
        check(kernel, x, weight)


def test_huge_fp16_values_and_zeros(kernel):
    x = (normal(20, 512).sign() * 60_000).half()
    x[3] = 0
    weight = layer(72, 512)
    check(kernel, x, weight, normal(72, dtype=torch.float16), slack=2)  # many values lie exactly between two steps
    zeros = weight._replace(codes=codec.pack(torch.full((72, 512), 32, dtype=torch.uint8, device=DEVICE)))
    with kernels.use_backend(kernel):
        assert not kernels.linear(x, zeros).any()
        assert not kernels.linear(x, weight)[3].any()


def test_a_nan_shows_in_its_row_only(kernel):
    if kernel == "kitchen":
        pytest.skip("comfy-kitchen's kernels turn a NaN into numbers")
    x = normal(4, 512)
    x[1, 300] = float("nan")
    with kernels.use_backend(kernel):
        assert kernels.linear(x, layer(72, 512)).isnan().all(dim=1).tolist() == [False, True, False, False]
        assert kernels.linear(x[1], layer(72, 512)).isnan().all()


@pytest.mark.parametrize("act", [None, "gelu_tanh", "swiglu", "rms_norm"])
@pytest.mark.parametrize(("m", "n", "rank"), [(3, 77, 5), (150, 264, 32), (300, 520, 136)])
def test_fusions(kernel, act, m, n, rank):
    if INTERPRETED and m > 3:
        pytest.skip("too slow in the interpreter")
    x = normal(m, 1024 if act == "swiglu" else 512)
    weight, norm = layer(n, 512), normal(512) if act == "rms_norm" else None
    branch = {"down": normal(rank, 512) * 0.02, "up": normal(n, rank) * 0.02 / rank**0.5}
    residual = {"residual": normal(m, n) * 0.02, "residual_scale": normal(n)}
    for extras in ({}, branch, residual, branch | residual):
        # An activation rounded to 16 bits moves many values by one INT8 step.
        check(kernel, x, weight, normal(n) * 0.01, Fusion(act, norm, 1e-6, **extras), slack=3)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu"])
def test_leading_columns_skip_the_activation(kernel, act):
    for m, led in ((3, 48),) if INTERPRETED else ((1, 16), (3, 48), (150, 512)):
        weight, width = layer(72, 768), (768 - led) * (2 if act == "swiglu" else 1)
        branch = {"down": normal(8, 768) * 0.02, "up": normal(72, 8) * 0.01}
        wide = normal(2, m, 2048)
        for x, extras in ((wide[..., -width:], {}), (wide[..., 1 : width + 1], {}), (wide[..., :width], branch)):
            check(kernel, x, weight, None, Fusion(act, lead=normal(2, m, led), **extras), slack=3)


@needs_gpu
def test_a_branch_reads_a_long_activated_row(kernel):
    fusion = Fusion("gelu_tanh", down=normal(32, 15360) * 0.02, up=normal(264, 32) * 0.1, lead=normal(300, 3072))
    check(kernel, normal(300, 21504)[:, 9216:], layer(264, 15360), None, fusion, slack=3)


@needs_gpu
@pytest.mark.parametrize("shape", [(18432, 3072), (70001, 1088), (300, 11264), (300, 16384), (300, 16640)])
def test_one_row_on_a_large_weight(kernel, shape):
    n, k = shape
    for dtype, group_size in zip(DTYPES, (16, 32, 64), strict=True):
        if kernel != "kitchen" or dtype != torch.float16:
            check(kernel, normal(1, 1, k, dtype=dtype), layer(n, k, group_size), normal(n, dtype=dtype) * 0.01)


def test_a_weight_larger_than_the_scratch_goes_in_slabs(kernel, monkeypatch):
    monkeypatch.setattr("comfy_w6a8.kernels.types.SCRATCH_BYTES", 256 * 320)
    _plan.cache_clear()
    extras = Fusion(None, None, 0.0, normal(40, 600) * 0.02, normal(600), normal(8, 320) * 0.02, normal(600, 8) * 0.01)
    for fusion in (None, extras):
        check(kernel, normal(40, 320), layer(600, 320), normal(600) * 0.01, fusion, slack=2)


@needs_gpu
@pytest.mark.parametrize(("n", "k"), [(20480, 256), (256, 20480)])
def test_more_than_2_to_the_31_elements(kernel, n, k):
    if torch.cuda.get_device_properties(DEVICE).total_memory < 20e9:
        pytest.skip("needs 20 GB of VRAM")
    x, weight = normal(200, k).repeat(540, 1), layer(n, k)
    with kernels.use_backend(kernel):
        last = kernels.linear(x, weight)[-200:]
    with kernels.use_backend("eager"):
        assert relative_error(last, kernels.linear(x[:200], weight)) < TOLERANCE[kernel.partition("/")[0]]


@pytest.mark.parametrize("backend", OWN)
def test_decoding_is_exact_for_every_code_and_scale(backend):
    scales = torch.tensor([b for b in range(256) if b & 127 != 127], dtype=torch.uint8, device=DEVICE)[:, None].repeat(
        1, 4
    )
    codes = codec.pack(torch.arange(64, dtype=torch.uint8, device=DEVICE).repeat(254, 1))
    exhaustive = Packed(codes, scales, torch.ones(254, device=DEVICE), 16, 64)
    for weight in (exhaustive, layer(37, 2688, 48), layer(37, 768, 32, float_scales=True)):
        assert torch.equal(BACKENDS[backend].decode(weight), eager.decode(weight))


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize(("k", "rotation"), [(64, 64), (2688, 64), (3072, 256), (16640, 256)])
def test_activations_are_within_one_step(backend, k, rotation):
    x = normal(3, k)
    values, scales = BACKENDS[backend].quantize_activations(x, rotation)
    expected, expected_scales = eager.quantize_activations(x, rotation)
    assert (values.int() - expected.int()).abs().max() <= 1
    assert (values != expected).float().mean() < 0.05
    assert relative_error(scales, expected_scales) < 1e-3


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("group_size", [16, 32, 48, 64])
@pytest.mark.parametrize("dithered", [False, True])
def test_search(backend, group_size, dithered):
    rotated = normal(5, 1344, dtype=torch.float32)
    scales = rotated.abs().amax(dim=1) / 127 * torch.tensor([[0.97], [1.1]], device=DEVICE)
    dither = torch.rand_like(rotated) if dithered else None
    modules = (BACKENDS[backend], eager)
    got, expected = (module.fit_groups(rotated, scales, group_size, False, None).sums for module in modules)
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)
    got, expected = (module.fit_groups(rotated, scales[:1], group_size, True, dither) for module in modules)
    assert (got.group_scales == expected.group_scales).float().mean() > 0.99
    levels = [
        eager.decode(Packed(codec.pack(f.codes), f.group_scales, scales[0], group_size, 64)) for f in (got, expected)
    ]
    assert (levels[0] == levels[1]).float().mean() > 0.99


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [32, 64, 120, 128, 256])
@pytest.mark.parametrize("eps", [None, 1e-6])
def test_head_norm_is_torchs(dtype, width, eps):
    qkv, weight = normal(2, 37, 3, 5, width, dtype=dtype), normal(width, dtype=dtype)
    qkv[0] *= 1e-3  # where eps matters
    key = qkv.permute(2, 0, 3, 1, 4)[1]
    for x in (key, key.contiguous(), key[0], key[:, :, :0], normal(1, 2, 3, width + 1, dtype=dtype)[..., 1:]):
        expected = torch.nn.functional.rms_norm(x, (width,), weight, eps)
        torch.testing.assert_close(kernels.head_norm(x, weight, eps), expected)


def test_a_head_norm_in_training_stays_with_torch(monkeypatch):
    monkeypatch.setattr(dispatch, "head_norm", None)
    weight = normal(128).requires_grad_()
    kernels.head_norm(normal(1, 2, 3, 128), weight, None).sum().backward()
    assert weight.grad.any()
