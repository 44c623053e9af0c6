"""The linear layer, step by step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from .. import codec
from ..types import Fusion, Layer, Packed, spans

_CHUNK = 1 << 23  # elements in a float32 temporary


def quantize_activations(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    """Rotate [M, K], then round each row to INT8. Returns the values and their float32 row scales."""
    values = x.new_empty(x.shape, dtype=torch.int8)
    scales = torch.empty(len(x), dtype=torch.float32, device=x.device)
    for span in spans(len(x), _CHUNK // x.shape[1]):
        rotated = codec.rotate(x[span], rotation)
        scales[span] = (rotated.abs().amax(dim=1) / 127).clamp_(min=1e-30)
        values[span] = rotated.div_(scales[span, None]).round_()
    return values, scales


def _steps(weight: Packed) -> Tensor:
    """What the group scales multiply, in float32."""
    codes = codec.unpack(weight.codes, weight.bits)
    return codes.float().sub_(codec.zero_code(weight.bits)) if weight.codebook is None else weight.codebook[codes.int()]


def decode(weight: Packed) -> Tensor:
    """The rotated weight as INT8 [N, K]."""
    if weight.bits == 8:
        return weight.codes
    n, k = weight.shape
    out = torch.empty(n, k, dtype=torch.int8, device=weight.codes.device)
    for span in spans(n, _CHUNK // k):
        steps = _steps(weight.rows(span)).unflatten(1, (-1, weight.group_size))
        out[span] = codec.level(steps, codec.scale_values(weight.group_scales[span])[..., None]).flatten(1)
    return out


@cache
def _has_int_mm(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    ones = torch.ones(32, 32, dtype=torch.int8, device=device)
    try:
        torch._int_mm(ones, ones.t())
    except RuntimeError:
        return False
    return True


def _products(a: Tensor, b: Tensor) -> Tensor:
    if not _has_int_mm(a.device):
        return codec.product(a.float(), b.float().t())
    # cuBLASLt takes only some row counts.
    padded = [functional.pad(t, (0, 0, 0, -len(t) % 32)) if len(t) % 32 else t for t in (a, b)]
    return torch._int_mm(padded[0], padded[1].t())[: len(a), : len(b)].float()


def gemm(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """out = (a @ b.T) * a_scales * b_scales + bias, for INT8 a and b."""
    for span in spans(len(a), _CHUNK // len(b)):
        block = _products(a[span], b).mul_(a_scales[span, None]).mul_(b_scales)
        out[span] = block if bias is None else block.add_(bias)


def linear(x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
    k, sizes = x.shape[-1], [layer.spec.weight.n for layer in layers]
    values, scales = quantize_activations(x.reshape(-1, k), layers[0].weight.rotation)
    out = x.new_empty(len(values), sum(sizes))
    for (weight, bias, *_), part in zip(layers, out.split(sizes, dim=1), strict=True):
        for span in spans(part.shape[1], _CHUNK // k // 32 * 32):
            slab = weight.rows(span)
            gemm(values, scales, decode(slab), slab.row_scales, None if bias is None else bias[span], part[:, span])
    return out.view(*x.shape[:-1], -1)
