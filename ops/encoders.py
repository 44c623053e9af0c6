"""A dense weight to the tensors of a stored layer: one function for each format that the pack writes."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import codec, eager
from ..kernels.operands import spans
from . import quantizer
from .errors import W6A8Error
from .formats import INT8, MARKER, W6A8, Format, marker_tensor
from .layout import stored_tensors


class Task(NamedTuple):
    layer: str
    format: Format
    effort: str
    device: torch.device
    stochastic: bool
    tick: Callable[[int], None]  # hears how many weights each finished piece had, and may raise to cancel


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]  # by their names within the layer
    error: float  # relative L2 of the weight


def _w6a8(weight: Tensor, task: Task) -> Encoded:
    seed = zlib.crc32(task.layer.encode()) if task.stochastic else None
    packed, error = quantizer.quantize(
        weight, task.format.group_size, task.effort,
        rotation=task.format.rotation, device=task.device, seed=seed, tick=task.tick,
    )  # fmt: skip
    return Encoded({f"weight{suffix}": tensor for suffix, tensor in stored_tensors(packed).items()}, float(error))


def _int8(weight: Tensor, task: Task) -> Encoded:
    n, k = weight.shape
    values, scales = weight.new_empty(n, k, dtype=torch.int8), weight.new_empty(n, 1, dtype=torch.float32)
    missed = whole = 0.0
    for span in spans(n, (1 << 22) // k):
        rows = weight[span].to(task.device, torch.float32)
        # Per-row INT8 after the rotation is just what activations get.
        rounded, steps = eager.quantize_activations(rows, task.format.rotation)
        if not steps.isfinite().all():
            raise W6A8Error("the weight holds NaN or infinite values", "Download or export the model again")
        values[span], scales[span, 0] = rounded, steps
        missed += float((codec.rotate(rounded * steps[:, None], task.format.rotation) - rows).square().sum())
        whole += float(rows.square().sum())
        task.tick(rows.numel())
    return Encoded({"weight": values, "weight_scale": scales}, (missed / whole) ** 0.5 if whole else 0.0)


ENCODERS: dict[str, Callable[[Tensor, Task], Encoded]] = {W6A8: _w6a8, INT8: _int8}


def encode(weight: Tensor, task: Task) -> Encoded:
    encoded = ENCODERS[task.format.name](weight, task)
    encoded.tensors[MARKER] = marker_tensor(task.format.marker())
    return encoded
