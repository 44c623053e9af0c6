"""The group-scale search of `eager.search`, one program per row and trial row scale."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from .. import codec
from ..eager.search import TRIALS
from ..types import Fit
from .prepare import e4m3_value


@triton.jit
def _level(step: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(step * scale + 12582912.0 - 12582912.0, -127.0), 127.0)


@triton.jit
def _bracket(
    t: tl.tensor, byte: tl.tensor, STEPS: tl.constexpr, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two levels, of which one is the nearest to t. Only with EXACT is t sure to lie between them."""
    scale = e4m3_value(byte)[:, None]
    if EXACT:
        step = t * (1.0 / scale) + 12582912.0 - 12582912.0
        step -= tl.where(_level(step, scale) > t, 1.0, 0.0)
    else:
        step = t * (1.0 / scale) - 0.5 + 12582912.0 - 12582912.0  # a floor, without the slow conversion unit
    step = tl.minimum(tl.maximum(step, -STEPS), STEPS - 2.0)
    return step, _level(step, scale), _level(step + 1.0, scale)


@triton.jit(do_not_specialize=["n"])
def search_kernel(
    rotated: tl.tensor, row_scales: tl.tensor, dither: tl.tensor, sums: tl.tensor, codes: tl.tensor,
    group_scales: tl.tensor, n: tl.int32, k: tl.int32,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, GROUPS: tl.constexpr, TRIALS: tl.constexpr,
    STEPS: tl.constexpr, EMIT: tl.constexpr, DITHER: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(GROUP <= WIDTH, "a group lies in one row of the tile")
    tl.static_assert(WIDTH & (WIDTH - 1) == 0 and GROUPS & (GROUPS - 1) == 0, "blocks are powers of 2")
    tl.static_assert(STEPS == 16.0 or STEPS == 32.0, "the steps below zero, at 5 or 6 bits")
    tl.static_assert(0x50 + TRIALS <= 0x7F, "the trials of the highest peak, from 8.0 on, are finite in e4m3")
    row = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(1) * n + row
    inverse = 1.0 / tl.load(row_scales + slot)
    within = tl.arange(0, WIDTH)[None, :]
    squared_error = tl.zeros((GROUPS,), tl.float32)
    overlap = tl.zeros((GROUPS,), tl.float32)
    energy = tl.zeros((GROUPS,), tl.float32)
    for start in range(0, k // GROUP, GROUPS):
        group = start + tl.arange(0, GROUPS)
        place = row * k + group[:, None] * GROUP + within
        inside = (group[:, None] < k // GROUP) & (within < GROUP)
        t = tl.load(rotated + place, mask=inside, other=0.0) * inverse
        reach = tl.minimum(tl.maximum(tl.max(tl.abs(t), axis=1), STEPS), 127.0) * (1.0 / STEPS)
        first = ((reach.to(tl.int32, bitcast=True) + (1 << 19)) >> 20) - (120 << 3)
        chosen = first
        least = tl.full((GROUPS,), float("inf"), tl.float32)
        for trial in tl.static_range(TRIALS):
            step, low, high = _bracket(t, first + trial, STEPS, False)
            miss = tl.minimum(tl.abs(t - low), tl.abs(high - t))
            error = tl.sum(miss * miss, axis=1)
            chosen = tl.where(error < least, first + trial, chosen)
            least = tl.minimum(error, least)
        step, low, high = _bracket(t, chosen, STEPS, True)
        share = tl.load(dither + place, mask=inside, other=0.5) if DITHER else 0.5
        upper = t - low > (high - low) * share
        level = tl.where(upper, high, low)
        squared_error += tl.sum((t - level) * (t - level), axis=1)
        overlap += tl.sum(t * level, axis=1)
        energy += tl.sum(level * level, axis=1)
        if EMIT:
            tl.store(codes + place, (step + tl.where(upper, STEPS + 1.0, STEPS)).to(tl.uint8), mask=inside)
            tl.store(group_scales + row * (k // GROUP) + group, chosen.to(tl.uint8), mask=group < k // GROUP)
    tl.store(sums + slot * 3, tl.sum(squared_error))
    tl.store(sums + slot * 3 + 1, tl.sum(overlap))
    tl.store(sums + slot * 3 + 2, tl.sum(energy))


def settings(group_size: int, emit: bool, dither: bool, bits: int = 6) -> dict[str, float]:
    width = triton.next_power_of_2(group_size)
    return {
        "GROUP": group_size, "WIDTH": width, "GROUPS": max(512 // width, 1), "TRIALS": TRIALS,
        "STEPS": float(codec.zero_code(bits)), "EMIT": emit, "DITHER": dither, "num_warps": 1,
    }  # fmt: skip


def fit_groups(
    rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool, dither: Tensor | None, bits: int = 6
) -> Fit:
    n, k = rotated.shape
    fit = Fit.empty(rotated, len(row_scales), group_size, emit)
    options = settings(group_size, emit, dither is not None, bits)
    search_kernel[n, len(row_scales)](rotated, row_scales, dither, *fit, n, k, **options)
    return fit
