"""The row-by-row operations against their definitions in float64."""

import pytest
import torch
from support import DEVICE

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import dispatch
from comfy_w6a8.kernels.torch_ops import norm_residual, qk_rope
from comfy_w6a8.kernels.types import Heads, Rope

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


def normal(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)


def rms_normed(x, weight, eps):
    groups = x.double().unflatten(-1, (-1, len(weight)))
    return (groups / (groups.square().mean(dim=-1, keepdim=True) + eps).sqrt() * weight).flatten(-2)


def assert_close(got, expected):
    tolerance = 4 * torch.finfo(got.dtype).eps + 1e-5
    assert got.shape == expected.shape
    assert ((got - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("width", [32, 64, 120, 128, 256])
@pytest.mark.parametrize("eps", [None, 1e-6])
def test_head_norm(dtype, width, eps):
    qkv, weight = normal(dtype, 2, 37, 3, 5, width), normal(dtype, width)
    qkv[0] *= 1e-3  # where eps matters
    key = qkv.permute(2, 0, 3, 1, 4)[1]
    for x in (key, key.contiguous(), key[0], normal(dtype, 1, 2, 3, width + 1)[..., 1:]):
        assert_close(kernels.head_norm(x, weight, eps), rms_normed(x, weight, eps or torch.finfo(torch.float32).eps))
    assert kernels.head_norm(key[:, :, :0], weight, eps).shape == (2, 5, 0, width)


@pytest.mark.parametrize("width", [32, 120, 256])
def test_a_layer_norm_of_heads(dtype, width):
    heads, weight = (normal(dtype, 2, 37, 3, 5, width) + 4)[:, :, 1], normal(dtype, width)
    centred = heads.double() - heads.double().mean(dim=-1, keepdim=True)
    for given, factor in ((weight, weight), (None, torch.ones_like(weight))):
        assert_close(kernels.head_norm(heads, given, 1e-6, centred=True), rms_normed(centred, factor, 1e-6))


def test_a_head_norm_in_training_stays_with_torch(dtype, monkeypatch):
    monkeypatch.setattr(dispatch, "run", None)
    weight = normal(dtype, 128).requires_grad_()
    kernels.head_norm(normal(dtype, 1, 2, 3, 128), weight, None).sum().backward()
    assert weight.grad.any()


def rotated(x, head_width, rope):
    heads, pairs = x.unflatten(2, (-1, head_width)).clone(), rope.table.shape[3]
    first, second = (
        (slice(pairs), slice(pairs, 2 * pairs)) if rope.split else (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    )
    a, b, table = heads[..., first].clone(), heads[..., second].clone(), rope.table.double()
    heads[..., first] = table[..., 0, 0] * a + table[..., 0, 1] * b
    heads[..., second] = table[..., 1, 0] * a + table[..., 1, 1] * b
    return heads.flatten(2)


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_width", "whole_rows", "table_shape", "split"),
    [
        (24, 24, 128, False, (1, 1, 64), False),  # Flux
        (6, 2, 64, False, (2, 1, 32), False),  # grouped queries
        (40, 40, 128, True, (1, 1, 64), False),  # Wan
        (5, 5, 32, True, (2, 5, 16), True),  # LTX-2
        (9, 9, 128, False, (1, 1, 48), True),  # MiniMax-H3
        (3, 3, 256, False, None, False),
        (3, 3, 96, False, (1, 1, 48), False),  # no kernel has this width
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_qk_rope(dtype, heads, key_heads, head_width, whole_rows, table_shape, split, in_place):
    widths = [count * head_width for count in (heads, key_heads, key_heads)]
    sources = normal(dtype, 2, 7, sum(widths)).split(widths, dim=2)
    weights = [normal(dtype, width if whole_rows else head_width) for width in widths[:2]]
    rope = None
    if table_shape:
        batches, own_heads, pairs = table_shape
        rope = Rope(normal(dtype if split else torch.float32, batches, 7, own_heads, pairs, 2, 2), split)
    expected = [rms_normed(x, weight, 1e-6) for x, weight in zip(sources, weights, strict=False)]
    expected = [rotated(x, head_width, rope) if rope else x for x in expected] + [sources[2].double()]

    joined = [torch.zeros(2, 10, width, dtype=dtype, device=DEVICE) for width in widths]
    targets = sources if in_place else [tensor[:, 3:] for tensor in joined]
    q, k, v = map(Heads, sources, targets, [*weights, None], [1e-6] * 3)
    qk_rope(q, k, None if in_place else v, head_width, rope)
    for got, wanted in zip(targets, expected, strict=True):
        assert_close(got, wanted)
    assert not any(tensor[:, :3].any() for tensor in joined)


@pytest.mark.parametrize("width", [64, 3840, 100])
@pytest.mark.parametrize("gated", [False, True])
def test_norm_residual(dtype, width, gated):
    x, residual, weight = normal(dtype, 2, 5, width), normal(dtype, 2, 5, width), normal(dtype, width)
    gate = normal(dtype, 2, 1, width) if gated else None
    expected = residual + rms_normed(x, weight, 1e-5) * (gate if gated else 1)
    assert_close(norm_residual(x.clone(), weight, 1e-5, None), rms_normed(x, weight, 1e-5))
    assert_close(norm_residual(x, weight, 1e-5, residual, gate), expected)
