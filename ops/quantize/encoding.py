"""What the encoders of the formats share: their task, GPTQ, and stochastic rounding."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import codec, gptq
from . import hessian, quantizer


class Task(NamedTuple):
    layer: str
    effort: str
    device: torch.device
    stochastic: bool = False
    tick: Callable[[int], None] = lambda weights: None  # hears of each finished piece, and may raise to cancel
    hessian: Tensor | None = None  # of the layer's inputs, on `device`

    @property
    def seed(self) -> int | None:
        return zlib.crc32(self.layer.encode()) if self.stochastic else None


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]  # by their names within the layer
    error: float  # relative L2: of the output where the task has a Hessian, else of the weight


def with_feedback(
    weight: Tensor,
    task: Task,
    group_size: int,
    rotation: int,
    grid_on: Callable[[torch.device], gptq.Grid],
    pack: Callable[[Tensor], Tensor],
) -> Encoded:
    """GPTQ. Without a Hessian, it is a plain search for each group's scale. `pack` takes uint8 codes."""
    n, k = weight.shape
    inputs = hessian.identity(k, task.device) if task.hessian is None else task.hessian
    within_block = min(rotation, inputs.shape[1])  # the identity has narrower blocks, and no rotation changes it
    feedback = hessian.gptq_feedback(inputs, within_block)
    inputs = hessian.rotated(hessian.normalised(inputs), within_block)
    grid, pieces = grid_on(task.device), []

    def fit(span: slice) -> None:
        rows = codec.rotate(weight[span].detach().to(task.device), rotation)
        scales = quantizer.row_scales(rows)[:, None]
        exact, unit = rows / scales, scales.max()
        codes, group_scales, levels = gptq.round_rows(exact, feedback, grid, group_size or 16)
        # In units of the largest step, since the squares of tiny weights would vanish.
        energies = torch.stack([hessian.energy(part * (scales / unit), inputs) for part in (exact - levels, exact)])
        energies = energies.cpu().double()[None] * float(unit) ** 2
        pieces.append([*(part.to(weight.device) for part in (pack(codes), group_scales, scales)), energies])

    # Each piece costs the same launches, so on a GPU it is as large as 1 GiB of VRAM allows.
    for span in quantizer.in_pieces(fit, n, (1 << (20 if task.device.type == "cpu" else 25)) // k):
        task.tick((span.stop - span.start) * k)
    packed, group_scales, scales, energies = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    tensors = {"weight": packed, "weight_scale": scales}
    if group_size:
        tensors = {"weight": packed, "weight_s_rel": group_scales.cpu().view(torch.float8_e4m3fn)}
        tensors["weight_s_channel"] = scales[:, 0]
    missed, whole = energies.sum(dim=0).tolist()
    return Encoded(tensors, (missed / whole) ** 0.5 if whole else 0.0)


def stochastically(weight: Tensor, task: Task, rotation: int, layout: Any, options: Mapping[str, Any]) -> Encoded:
    """By a layout of comfy-kitchen, after a small change, which rounding to the nearest level would undo."""
    dense = weight.to(task.device, torch.float32)
    quantizer.row_scales(dense)  # refuses NaN
    codes, params = layout.quantize(dense, convrot_groupsize=rotation, stochastic_rounding=task.seed or 1, **options)
    unit = dense.abs().max().clamp(min=1e-36)
    error = ((layout.dequantize(codes, params) - dense) / unit).norm() / (dense / unit).norm().clamp(min=1e-30)
    task.tick(weight.numel())
    tensors = layout.state_dict_tensors(codes, params)
    return Encoded({f"weight{suffix}": tensor for suffix, tensor in tensors.items()}, float(error))
