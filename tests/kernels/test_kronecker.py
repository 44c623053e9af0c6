"""A layer with a Kronecker product, against the product written out in float64."""

import sys

import pytest
import torch
from dispatch_support import REFERENCE
from support import DEVICE, needs_gpu

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, cuda, dispatch, eager, operands, selftest, unfused
from comfy_w6a8.kernels.kronecker import kronecker_linear
from comfy_w6a8.kernels.types import HALVING, DispatchKey

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def normal(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)


def widened(fusion):
    return Fusion(*(f.double() if torch.is_tensor(f) and f.is_floating_point() else f for f in fusion))


def worst_row(got, expected):
    assert got.shape == expected.shape
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def inputs(dtype, batch, tokens, k):
    """Each kind of work before a layer, with an x that is a view of a wider tensor."""
    wide, rows = normal(dtype, batch, tokens, 2 * k + 16) + 0.5, batch * tokens
    for act in (None, "gelu", "silu", *HALVING):
        yield wide[..., 16 : 16 + k * (2 if act in HALVING else 1)], Fusion(act)
    yield wide[..., :k], Fusion("sigmoid_gate", scale=wide[..., k : 2 * k])
    prefix = normal(dtype, batch, tokens, 48)
    yield wide[..., : k - 48], Fusion("gelu_tanh", prefix=prefix)
    yield wide[..., : 2 * (k - 48)], Fusion("swiglu", prefix=prefix)
    scale, shift = normal(dtype, batch, 1, 2 * k).chunk(2, dim=-1)
    weight, bias = normal(dtype, 2, k)
    yield wide[..., :k], Fusion("layer_norm", weight, 1e-6, act_bias=bias, scale=scale, shift=shift)
    index = torch.arange(rows, dtype=torch.int32, device=DEVICE) % 3
    yield wide[..., :k], Fusion("rms_norm", None, 1e-6, scale=normal(dtype, 3, k), vector_index=index)


def layer_and_factors(like, n, k, outer_shape, rank=0):
    """The product, the branch and the weight each make an output of about the same size."""
    dtype, (outputs, segments) = like.dtype, outer_shape
    weight = selftest.random_weight(DispatchKey(DEVICE, dtype, 64), n, k)
    dense = kernels.dequantize(weight).double()
    size = float(dense.std())
    outer, inner = normal(dtype, *outer_shape), normal(dtype, n // outputs, k // segments) * size
    down, up = (normal(dtype, rank, k) * rank**-0.5, normal(dtype, n, rank) * size) if rank else (None, None)
    dense += torch.kron(outer.double(), inner.double()) + (up.double() @ down.double() if rank else 0)
    return operands.layer(like, weight, normal(dtype, n) * 0.01, down, up), outer, inner, dense


@pytest.mark.parametrize(
    ("tokens", "n", "outer_shape", "rank"),
    [(150, 384, (8, 8), 0), (1, 384, (8, 8), 0), (7, 192, (6, 4), 8), (7, 132, (4, 16), 0), (7, 192, (48, 40), 0)],
)
def test_each_fusion_before_and_after(tokens, n, outer_shape, rank):
    dtype, k, batch = torch.bfloat16, 320, min(tokens, 2)
    layer, outer, inner, dense = layer_and_factors(normal(dtype, 1), n, k, outer_shape, rank)
    for x, before in inputs(dtype, batch, tokens, k):
        plain = unfused.activate(x.double(), widened(before)) @ dense.t() + layer.bias
        assert worst_row(kronecker_linear(x, layer, outer, inner, before), plain) < 0.015

        index = before.vector_index
        gate = normal(dtype, batch, 1, n) if index is None else normal(dtype, 3, n)
        gates = gate if index is None else gate[index.long()].view_as(plain)
        for scale, in_place in ((None, False), (None, True), (gate, False), (gate, True)):
            residual = normal(dtype, *plain.shape) * 0.02
            given, fusion = residual.clone(), before._replace(residual_scale=scale, in_place=in_place)
            got = kronecker_linear(x, layer, outer, inner, fusion._replace(residual=given))
            assert worst_row(got, residual + plain * (1 if scale is None else gates)) < 0.02
            assert torch.equal(given, got if in_place else residual)


def test_a_large_residual_is_rounded_once():
    x, residual = normal(torch.bfloat16, 64, 256), normal(torch.bfloat16, 64, 256)
    layer, outer, inner, dense = layer_and_factors(x, 256, 256, (8, 8))
    gate = torch.ones_like(x[0])
    expected = residual + x.double() @ dense.t() + layer.bias
    got = kronecker_linear(x, layer, outer, inner, Fusion(residual=residual, residual_scale=gate))
    assert (got - expected).norm() < 1.1 * (expected.bfloat16() - expected).norm()


def test_no_rows_and_factors_that_do_not_fit():
    x = normal(torch.bfloat16, 3, 256)
    layer, outer, inner, _ = layer_and_factors(x, 128, 256, (4, 4))
    assert kronecker_linear(x[:0], layer, outer, inner, Fusion()).shape == (0, 128)
    with pytest.raises(ValueError, match="do not fit"):
        kronecker_linear(x, layer, outer[:, :2], inner, Fusion())


@pytest.mark.usefixtures("fresh_choices")
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_wrong_kernel_is_named_and_torch_takes_its_place(backends, warnings_said, is_sound):
    backends(first=REFERENCE)
    operations = sys.modules["comfy_w6a8.kernels.first"].BACKEND.operations
    operations["kronecker_mix"] = lambda x, fusion, outer, columns: eager.kronecker_mix(
        x, fusion if is_sound else fusion._replace(shift=None), outer, columns
    )
    operations["gated_residual"] = lambda x, fusion: unfused.add_residual(
        x, fusion if is_sound else fusion._replace(in_place=False)
    )
    x, shift, gate = normal(torch.bfloat16, 3, 5, 256)
    layer, outer, inner, dense = layer_and_factors(x, 256, 256, (8, 8))
    fusion = Fusion("rms_norm", None, 1e-6, torch.zeros_like(x), gate, shift=shift, in_place=True)
    expected = (unfused.activate(x.double(), widened(fusion)) @ dense.t() + layer.bias) * gate
    kronecker_linear(x, layer, outer, inner, fusion)
    assert worst_row(fusion.residual, expected) < 0.02
    for operation in operations:
        assert any(f"first cannot run {operation}" in warning for warning in warnings_said()) != is_sound


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("operation", ["kronecker_mix", "gated_residual"])
def test_the_cuda_kernel_passes_its_check(operation, dtype):
    assert dispatch._provider(operation, DispatchKey(DEVICE, dtype), "cuda") is cuda.BACKEND.operations[operation]


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_cuda_mix(dtype):
    longest = (56 << 10) // dtype.itemsize
    for outputs, segments, k in ((8, 8, 3072), (8, 8, 12288), (1, 1, 64), (7, 5, 1000), (32, 32, longest)):
        outer = normal(dtype, outputs, segments)
        for x, fusion in inputs(dtype, 2, 3, k):
            folded = unfused.activate(x.double(), widened(fusion)).reshape(6, segments, -1)
            got = cuda.BACKEND.operations["kronecker_mix"](x, fusion, outer, k // segments)
            expected = torch.einsum("os,msc->moc", outer.double(), folded).flatten(1)
            assert worst_row(got.view(6, -1), expected) < max(torch.finfo(dtype).eps, 2e-3), (k, fusion.act)
