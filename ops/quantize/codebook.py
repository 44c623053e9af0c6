"""Float weights to the indices of a given codebook, without calibration data."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels import Packed, codec
from . import quantizer
from .encoding import Task

_TRIALS = range(-2, 3)  # e4m3 bytes around the scale under which the outermost level is a group's peak


def _round(groups: Tensor, levels: Tensor, share: Tensor | float) -> tuple[Tensor, Tensor]:
    """The codes and their errors. A value takes the upper of its two levels when it is more than `share` of the way."""
    below = (torch.searchsorted(levels, groups) - 1).clamp_(0, levels.shape[-1] - 2)
    low, high = levels.gather(-1, below), levels.gather(-1, below + 1)
    upper = groups - low > (high - low) * share
    return below + upper, torch.where(upper, high, low) - groups


def _best_scales(groups: Tensor, steps: Tensor) -> Tensor:
    reach = (groups.abs().amax(dim=-1, keepdim=True) / steps.abs().max()).clamp_(2**-5, 256)
    nearest = ((reach.view(torch.int32) + (1 << 19)) >> 20) - (120 << 3)
    tried = [(nearest + trial).to(torch.uint8) for trial in _TRIALS]
    errors = [_round(groups, codec.level(steps, codec.scale_values(byte)), 0.5)[1].norm(dim=-1) for byte in tried]
    return torch.cat(tried, dim=-1).gather(-1, torch.stack(errors, dim=-1).argmin(dim=-1, keepdim=True))


def quantize(weight: Tensor, codebook: Tensor, group_size: int, rotation: int, task: Task) -> tuple[Packed, Tensor]:
    """As `quantizer.quantize`, onto the 2^bits levels of a float32 codebook."""
    (n, k), bits = weight.shape, len(codebook).bit_length() - 1
    steps = codebook.to(task.device).sort().values
    generator = None if task.seed is None else torch.Generator(task.device).manual_seed(task.seed)
    packed = Packed(
        weight.new_empty(n, k // 8 * bits, dtype=torch.int8),
        weight.new_empty(n, k // group_size, dtype=torch.uint8),
        weight.new_empty(n, dtype=torch.float32),
        group_size,
        rotation,
        bits,
        steps.to(weight.device),
    )
    norms = weight.new_empty(2, n, dtype=torch.float32)

    def fit(span: slice) -> None:
        rotated = codec.rotate(weight[span].detach().to(task.device), rotation)
        row_scales = quantizer.row_scales(rotated)
        groups = rotated.div_(row_scales[:, None]).unflatten(1, (-1, group_size))
        scales = _best_scales(groups, steps)
        share = 0.5 if generator is None else torch.empty_like(groups).uniform_(generator=generator)
        codes, errors = _round(groups, codec.level(steps, codec.scale_values(scales)), share)
        packed.codes[span] = codec.pack(codes.flatten(1).to(torch.uint8), bits)
        packed.group_scales[span], packed.row_scales[span] = scales[..., 0], row_scales
        norms[0, span], norms[1, span] = errors.norm(dim=(1, 2)), groups.norm(dim=(1, 2))

    for span in quantizer.in_pieces(fit, n, (1 << (18 if task.device.type == "cpu" else 23)) // k):
        task.tick((span.stop - span.start) * k)
    return packed, quantizer.relative_error(norms, packed.row_scales)
