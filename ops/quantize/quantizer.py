"""Float weights to 6 or 5 bits, without calibration data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from ... import kernels
from ...kernels import Packed, codec
from ...kernels.devices import is_out_of_memory
from ...kernels.log import warn_once
from ..errors import W6A8Error

EFFORTS = ("auto", "fast", "best")


def row_scales(rotated: Tensor) -> Tensor:
    """The INT8 step of each row. Its floor keeps a row of zeros, and the step's inverse, normal numbers."""
    scales = (rotated.abs().amax(dim=1) / 127).clamp_(min=1e-36)
    if not scales.isfinite().all():
        raise W6A8Error("the weight holds NaN or infinite values", "Download or export the model again")
    return scales


def relative_error(norms: Tensor, scales: Tensor) -> Tensor:
    """From each row's norm of the error and of the weight, [2, N] in steps: the squares of weights can vanish."""
    missed, whole = (norms * (scales / scales.max())).norm(dim=1)
    return missed / whole.clamp(min=1e-30)


def rotation_for(columns: int) -> int | None:
    return next((size for size in (256, 64) if columns % size == 0), None)


def check_group_size(group_size: int, columns: int) -> None:
    if group_size < 16 or group_size % 16 or columns % group_size:
        raise W6A8Error(
            f"group size {group_size} is not a multiple of 16 that divides the {columns} columns", "Use 16, 32 or 64"
        )


def resolve_effort(effort: str, device: torch.device) -> str:
    if effort not in EFFORTS:
        raise W6A8Error(f"there is no effort {effort!r}", f"Use one of {', '.join(EFFORTS)}")
    if effort == "auto":
        return "fast" if device.type == "cpu" else "best"
    return effort


@cache
def _row_trials(device: torch.device) -> Tensor:
    return torch.logspace(math.log10(0.97), math.log10(1.20), 16, dtype=torch.float32)[:, None].to(device)


def _refit(scales: Tensor, sums: Tensor) -> Tensor:
    """The least-squares row scale for the levels that were chosen."""
    _, overlap, energy = sums.unbind(-1)
    return torch.where(energy > 0, scales * (overlap / energy), scales)


def _search_rows(rotated: Tensor, start: Tensor, group_size: int, bits: int) -> Tensor:
    factors = _row_trials(rotated.device)
    trials = factors * start
    sums = kernels.fit_groups(rotated, trials, group_size, False, None, bits).sums
    best = (sums[..., 0] * factors.square()).argmin(dim=0, keepdim=True)
    return _refit(trials, sums).gather(0, best)[0]


def in_pieces(work: Callable[[slice], None], rows: int, step: int) -> Iterator[slice]:
    """Run `work` on `step` rows at a time, or on fewer once memory has run out. Yields each finished span."""
    start, step = 0, max(min(step, rows), 1)
    while start < rows:
        span = slice(start, min(start + step, rows))
        try:
            work(span)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if step == 1:
                raise W6A8Error(
                    "the GPU has no memory left for even one row", "Close programs that use it, or pass --device cpu"
                ) from None
            warn_once("The GPU ran out of memory, so quantizing goes on in smaller pieces.")
            step //= 2
        else:
            start = span.stop
            yield span


def quantize(
    weight: Tensor,
    group_size: int = 16,
    effort: str = "auto",
    *,
    bits: int = 6,
    rotation: int | None = None,
    device: torch.device | None = None,
    seed: int | None = None,
    tick: Callable[[int], None] | None = None,
) -> tuple[Packed, Tensor]:
    """Returns the packed weight, on the device of `weight`, and its relative L2 error.

    The work is done on `device`, some rows at a time, and `tick` hears how many weights each piece
    had. With a `seed`, rounding is stochastic. A weight that was packed before a small change needs
    that: the search finds its old levels again, and the nearest level would undo the change.
    """
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        raise W6A8Error(f"a {weight.dtype} tensor of shape {tuple(weight.shape)} is no weight", "Pass a float matrix")
    n, k = weight.shape
    rotation = rotation or rotation_for(k)
    if rotation is None or k % rotation:
        raise W6A8Error(f"{k} columns are not a multiple of {rotation or 64}", "Leave this layer unquantized")
    check_group_size(group_size, k)
    device = device or weight.device
    best = resolve_effort(effort, device) == "best"
    generator = None if seed is None else torch.Generator(device).manual_seed(seed)
    packed = Packed(
        weight.new_empty(n, k // 8 * bits, dtype=torch.int8),
        weight.new_empty(n, k // group_size, dtype=torch.uint8),
        weight.new_empty(n, dtype=torch.float32),
        group_size,
        rotation,
        bits,
    )
    norms = weight.new_empty(2, n, dtype=torch.float32)

    def fit(span: slice) -> None:
        rotated = codec.rotate(weight[span].detach().to(device), rotation)
        scales = row_scales(rotated)
        if best:
            scales = _search_rows(rotated, scales, group_size, bits)
        dither = None if generator is None else torch.empty_like(rotated).uniform_(generator=generator)
        sums, codes, group_scales = kernels.fit_groups(rotated, scales[None], group_size, True, dither, bits)
        assert codes is not None and group_scales is not None
        packed.codes[span] = codec.pack(codes, bits)
        packed.group_scales[span] = group_scales
        packed.row_scales[span] = scales
        norms[0, span], norms[1, span] = sums[0, :, 0].sqrt(), (rotated / scales[:, None]).norm(dim=1)

    for span in in_pieces(fit, n, (1 << (20 if device.type == "cpu" else 24)) // k):
        if tick:
            tick((span.stop - span.start) * k)
    return packed, relative_error(norms, packed.row_scales)
