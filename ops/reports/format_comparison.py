"""Weight error against bytes for W6A8 and the formats around it, on a model's own weights.

The other formats get their usual rounding to the nearest value, from comfy-kitchen where it has them.
No calibration is used, and the rounding of activations, which differs between formats, is left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from ..formats import OWN_FORMATS
from ..layer_kinds import is_vocabulary
from ..planning.options import Options
from ..planning.planner import make_plan
from ..quantize.encoding import Task
from ..quantize.quantizer import row_scales
from ..sources.base import Source
from . import gguf_formats
from .report import RankingRow

_LAYERS, _ROWS = 24, 128  # the sample
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
_TINY = 1e-30


def _in_kitchen(layout: Any, weight: Tensor, **options: object) -> Tensor:
    return layout.dequantize(*layout.quantize(weight, **options))[: weight.shape[0], : weight.shape[1]]


def _e2m1(x: Tensor) -> Tensor:
    return _E2M1[torch.bucketize(x.abs(), (_E2M1[1:] + _E2M1[:-1]) / 2)].copysign(x)


def _grouped(weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
    groups = weight.reshape(-1, size)
    return groups, groups.abs().amax(dim=1, keepdim=True).clamp(min=_TINY)


def _mxfp4(weight: Tensor) -> Tensor:
    groups, peaks = _grouped(weight, 32)
    scales = (peaks.log2().floor() - 2).exp2()
    return (_e2m1(groups / scales) * scales).view_as(weight)


def _integers(bits: int, weight: Tensor) -> Tensor:
    groups, peaks = _grouped(weight, 32)
    half = 1 << (bits - 1)
    scales = peaks / (half - 0.5)
    return ((groups / scales).round().clamp(-half, half - 1) * scales).view_as(weight)


class Rival(NamedTuple):
    bits: float  # a weight, with its share of the scales
    rounded: Callable[[Tensor], Tensor]  # a float32 weight as the format would hold it


RIVALS = {
    "FP8": Rival(8, partial(_in_kitchen, kitchen.TensorCoreFP8Layout, scale="recalculate")),
    "MXFP8": Rival(8.25, partial(_in_kitchen, kitchen.TensorCoreMXFP8Layout)),
    "GGUF Q8_0": Rival(8.5, gguf_formats.q8_0),
    "GGUF Q6_K": Rival(6.5625, gguf_formats.q6_k),
    "GGUF Q5_1": Rival(6, gguf_formats.q5_1),
    "INT6 group 32": Rival(6.5, partial(_integers, 6)),
    "NVFP4": Rival(4.5, partial(_in_kitchen, kitchen.TensorCoreNVFP4Layout)),
    "INT4 group 32": Rival(4.5, partial(_integers, 4)),
    "MXFP4": Rival(4.25, _mxfp4),
}
OWN = {own.label: own for kind in OWN_FORMATS for own in (kind(size, 256) for size in kind.typical_errors)}


def rank(source: Source, options: Options, tick: Callable[[], None] = lambda: None) -> list[RankingRow]:
    """A row for each format, from the least error. `bytes` is the whole model, with the same layers quantized.

    Its token embedding and head are INT8 in every row.
    It is empty where no layer is left to quantize. `tick` may raise to cancel.
    """
    plan = make_plan(source, Options(keep=options.keep, include=options.include))
    layers = [(name, item) for name, item in plan.conversions().items() if not is_vocabulary(item[0].name)]
    device = options.work_device()
    if not layers:
        return []
    errors: dict[str, float] = dict.fromkeys([*OWN, *RIVALS], 0.0)
    # Drawn, not evenly spaced: a stride could meet the same layer of every block.
    sample = torch.randperm(len(layers), generator=torch.Generator().manual_seed(0))[:_LAYERS].tolist()
    for name, (planned, usual) in (layers[index] for index in sorted(sample)):
        rows = source.tensors[name].read().flatten(0, -2)
        rows = rows[:: -(-len(rows) // _ROWS)].to("cpu", torch.float32).contiguous()
        rows = rows / row_scales(rows).max()  # no format's error depends on it, and tiny squares would vanish
        task = Task(planned.name, options.effort, device, tick=lambda weights: tick())
        for label, own in OWN.items():
            errors[label] += replace(own, rotation=usual.rotation).encode(rows, task).error
        for label, rival in RIVALS.items():
            errors[label] += float((rival.rounded(rows) - rows).norm() / rows.norm().clamp(min=_TINY))
    weights = sum(math.prod(planned.shape) for _, (planned, _) in layers)
    rest = sum(spec.nbytes for spec in plan.specs(source).values())
    rest -= sum(usual.nbytes(*planned.shape) for _, (planned, usual) in layers)
    sizes = {label: int(weights * rival.bits / 8) for label, rival in RIVALS.items()}
    sizes |= {label: sum(own.nbytes(*planned.shape) for _, (planned, _) in layers) for label, own in OWN.items()}
    return [
        RankingRow(label, 8 * sizes[label] / weights, rest + sizes[label], total / len(sample))
        for label, total in sorted(errors.items(), key=lambda item: item[1])
    ]
