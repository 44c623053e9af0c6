"""A float32 weight as GGUF's Q8_0, Q6_K and Q5_1 would hold it, without an importance matrix.

They are written from the formats' definitions, because the gguf library is optional and cannot write Q6_K.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_RANGE = 4.0  # the weight is scaled to about this peak, at which float16 scales have all their bits


def _blocks(weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The blocks, which run on across rows, and the power of two that they were divided by."""
    unit = (weight.abs().max().clamp(min=1e-30) / _RANGE).log2().ceil().exp2()
    flat = weight.flatten() / unit
    return torch.nn.functional.pad(flat, (0, -len(flat) % size)).view(-1, size), unit


def _restored(blocks: Tensor, unit: Tensor, weight: Tensor) -> Tensor:
    return blocks.flatten()[: weight.numel()].view(weight.shape) * unit


def _over(values: Tensor, steps: Tensor) -> Tensor:
    return torch.where(steps != 0, values / steps, 0)


def _signed_peak(values: Tensor) -> Tensor:
    return values.gather(-1, values.abs().argmax(dim=-1, keepdim=True))


def q8_0(weight: Tensor) -> Tensor:
    blocks, unit = _blocks(weight, 32)
    steps = blocks.abs().amax(dim=1, keepdim=True) / 127
    return _restored(_over(blocks, steps).round() * steps.half(), unit, weight)


def q5_1(weight: Tensor) -> Tensor:
    blocks, unit = _blocks(weight, 32)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    steps = (high - low) / 31
    return _restored(_over(blocks - low, steps).round() * steps.half() + low.half(), unit, weight)


class Q6KBlocks(NamedTuple):
    codes: Tensor  # [blocks, 16, 16], from -32 to 31
    group_scales: Tensor  # [blocks, 16, 1], from -128 to 127
    block_scales: Tensor  # float16 [blocks, 1, 1]

    def values(self) -> Tensor:
        return self.codes * (self.block_scales * self.group_scales)


def _fit_steps(groups: Tensor) -> Tensor:
    """Of 19 steps that put the peak near -32, the best after a least-squares fit weighted by the squares."""
    peaks, importance = _signed_peak(groups), groups.square()
    best_gain, best_steps = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for tenths in (0, *range(-9, 0), *range(1, 10)):
        codes = _over(groups * -(32 + tenths / 10), peaks).round().clamp(-32, 31)
        overlap = (importance * groups * codes).sum(dim=-1, keepdim=True)
        steps = _over(overlap, (importance * codes.square()).sum(dim=-1, keepdim=True))
        best_steps = torch.where(steps * overlap > best_gain, steps, best_steps)
        best_gain = torch.maximum(best_gain, steps * overlap)
    return best_steps


def q6_k_blocks(blocks: Tensor) -> Q6KBlocks:
    """From [blocks, 256]."""
    groups = blocks.view(-1, 16, 16)
    steps = _fit_steps(groups)
    exact = _signed_peak(steps.mT) / -128
    group_scales, block_scales = _over(steps, exact).round().clamp(max=127), exact.half()
    codes = _over(groups, block_scales * group_scales).round().clamp(-32, 31)
    return Q6KBlocks(codes, group_scales, block_scales)


def q6_k(weight: Tensor) -> Tensor:
    blocks, unit = _blocks(weight, 256)
    return _restored(q6_k_blocks(blocks).values(), unit, weight)
