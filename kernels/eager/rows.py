"""The operations that work row by row."""

from __future__ import annotations

import comfy_kitchen
from torch import Tensor
from torch.nn import functional

from .. import unfused
from ..types import Fusion, Heads, Rope


def head_norm(x: Tensor, weight: Tensor | None, eps: float, centred: bool = False) -> Tensor:
    norm = functional.layer_norm if centred else functional.rms_norm
    return norm(x, x.shape[-1:], weight, eps=eps)


def qk_rope(q: Heads, k: Heads | None, v: Heads | None, head_width: int, rope: Rope | None) -> None:
    for source, target, weight, eps in filter(None, (q, k, v)):
        if weight is None:
            target.copy_(source)
            continue
        normed = head_norm(source.unflatten(2, (-1, len(weight))), weight, eps).to(source.dtype)
        heads = normed.flatten(2).unflatten(2, (-1, head_width))
        if rope is not None:
            rotate = comfy_kitchen.apply_rope_split_half1 if rope.split else comfy_kitchen.apply_rope1
            rotated = heads[..., : 2 * rope.table.shape[3]]
            rotated.copy_(rotate(rotated.contiguous(), rope.table))
        target.copy_(heads.flatten(2))


def norm_residual(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, gate: Tensor | None) -> Tensor:
    return unfused.add_residual(head_norm(x, weight, eps).to(x.dtype), Fusion(residual=residual, residual_scale=gate))


def kronecker_mix(x: Tensor, fusion: Fusion, outer: Tensor, columns: int) -> Tensor:
    """`outer` times each row of the layer's input, folded into a matrix of so many columns. The results are stacked."""
    folded = unfused.activate(x, fusion).reshape(-1, outer.shape[1], columns)
    return (outer @ folded).to(x.dtype).reshape(-1, columns)
