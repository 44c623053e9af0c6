"""Choose each group's scale by trying a few and scoring them against the levels they decode to."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from .. import codec
from ..types import Fit, spans

TRIALS = 6  # consecutive e4m3 bytes tried per group; a seventh almost never wins
ONE = 0x38  # the byte of 1.0. Its levels are consecutive integers, so no smaller scale can do better
_SCALES = 25 + TRIALS - 1  # from 1.0 to the last trial of a 5-bit group that reaches 127
_CELLS = 512  # half-integer cells of -128..128


def first_trial(peak: Tensor, bits: int) -> Tensor:
    """The e4m3 byte, as int32, nearest to the scale under which the lowest code reaches a group's peak."""
    steps = codec.zero_code(bits)
    scale = (peak.clamp(steps, 127) / steps).view(torch.int32)
    return ((scale + (1 << 19)) >> 20) - (120 << 3)


def bracket(t: Tensor, scales: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last step whose level is not above t, that level and the next."""
    step, steps = (t / scales).round_(), codec.zero_code(bits)
    step = step.sub_(codec.level(step, scales).gt_(t)).clamp_(-steps, steps - 2)
    return step, codec.level(step, scales), codec.level(step + 1, scales)


@cache
def _nearest_levels(bits: int, device: torch.device) -> Tensor:
    # Levels are integers, so the nearest one is the same throughout a half-integer cell.
    t = (torch.arange(_CELLS, dtype=torch.float32) + 0.5) / 2 - 128
    scales = codec.scale_values(torch.arange(ONE, ONE + _SCALES, dtype=torch.uint8))
    _, low, high = bracket(t, scales[:, None], bits)
    return torch.where(t - low > high - t, high, low).flatten().to(device)


def _best_scales(t: Tensor, bits: int) -> Tensor:
    """t is [group_size, groups]: sums down a column vectorise better than sums of short rows."""
    table = _nearest_levels(bits, t.device)
    first = first_trial(t.abs().amax(dim=0), bits)
    cells = (t * 2).add_(256).clamp_(0, _CELLS - 1).int().add_((first - ONE) * _CELLS).view(-1)
    errors = [
        table[trial * _CELLS :].index_select(0, cells).view_as(t).sub_(t).square_().sum(dim=0)
        for trial in range(TRIALS)
    ]
    return (first + torch.stack(errors, dim=1).argmin(dim=1)).to(torch.uint8)


def fit_groups(
    rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool, dither: Tensor | None, bits: int = 6
) -> Fit:
    """Fit float32 [N, K] under each row of `row_scales` [C, N].

    A value takes the upper of its two levels when it is more than `dither` [N, K] of the way
    there. Without one, that is a half: the nearest level.
    """
    n, k = rotated.shape
    sums, codes, group_scales = Fit.empty(rotated, len(row_scales), group_size, emit)
    chunk = 1 << (17 if rotated.device.type == "cpu" else 23)  # a CPU's temporaries stay in its cache
    for span in spans(n, chunk // k):
        columns = rotated[span].reshape(-1, group_size).t().contiguous().view(group_size, -1, k // group_size)
        share = 0.5 if dither is None else dither[span].unflatten(1, (-1, group_size)).permute(2, 0, 1)
        for trial, row_scale in enumerate(row_scales[:, span]):
            t = columns / row_scale[:, None]
            chosen = _best_scales(t.flatten(1), bits).view(t.shape[1:])
            step, low, high = bracket(t, codec.scale_values(chosen), bits)
            gap = high.sub_(low)
            upper = (t - low).gt_(gap * share)
            levels = low.addcmul_(gap, upper)
            terms = ((t - levels).square_(), t * levels, levels.square())
            sums[trial, span] = torch.stack([term.sum(dim=0).sum(dim=1) for term in terms], dim=1)
            if codes is not None and group_scales is not None:
                codes[span] = step.add_(upper).add_(codec.zero_code(bits)).to(torch.uint8).permute(1, 2, 0).flatten(1)
                group_scales[span] = chosen
    return Fit(sums, codes, group_scales)
