"""Whether layers hold the weights of one model, of a finetune of it, or of another model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any, NamedTuple

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ... import kernels
from ...ops.calibration.stats_file import SAME_WEIGHTS
from ...ops.formats import FORMATS, Format
from ...ops.formats.decoding import FP8
from ...ops.tensor import layout
from ..host import compat

_LAYERS, _ROWS = 9, 64


class Likeness(NamedTuple):
    """Each is the median over some layers."""

    cosine: float
    distance: float  # relative L2
    rounding: float  # the distance that the two formats can explain

    @property
    def is_another_model(self) -> bool:
        return self.cosine < SAME_WEIGHTS

    @property
    def is_finetune(self) -> bool:
        return self.distance > self.rounding


def first_rows(layer: Any, count: int) -> Tensor:
    """Of a Linear's weight, however it is stored: in float32 on the CPU, without the patches of its model."""
    weight = layer.weight.detach()
    if layout.is_packed(weight):  # an older comfy-kitchen cannot decode it
        weight = kernels.dequantize(layout.unwrap(weight).rows(slice(count)))
    elif isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    rows = weight[:count].to("cpu", torch.float32)
    smoothing = getattr(layer, "pre_quant_scale", None)
    return rows if smoothing is None else rows * smoothing.to(rows)


def _rounding(layer: Any) -> float:
    weight = layer.weight
    if not isinstance(weight, QuantizedTensor):
        return Format.most_error if weight.dtype in FP8 else 0.0
    return (
        layout.format_of(weight) if layout.is_packed(weight) else FORMATS.get(layer.quant_format, Format)
    ).most_error


def likeness(layers: Mapping[str, nn.Module], other_of: Callable[[str, nn.Module], nn.Module]) -> Likeness | None:
    """Of a few Linears among `layers`, each with the one that `other_of` makes. None if none of them can tell."""
    names = [name for name, layer in layers.items() if compat.is_linear(layer)]
    found = []
    for name in names[:: len(names) // _LAYERS + 1]:
        pair = layers[name], other_of(name, layers[name])
        ours, theirs = (first_rows(layer, _ROWS).flatten() for layer in pair)
        if ours.any() or theirs.any():
            cosine = torch.cosine_similarity(ours, theirs, dim=0)
            distance = (theirs - ours).norm() / max(ours.norm(), theirs.norm())
            found.append(Likeness(float(cosine), float(distance), math.hypot(*map(_rounding, pair))))
    return Likeness(*map(median, zip(*found, strict=True))) if found else None
