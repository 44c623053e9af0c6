"""A model as it would be in formats that users know, to judge an error by.

Each weight is rounded as its layer runs, so no second copy of the model is held. Activations are not rounded.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ...kernels import codec
from ...kernels.eager.linear import quantize_activations
from ...kernels.types import spans
from ...ops.errors import W6A8Error, counted
from ...ops.layer_kinds import is_bank, is_vocabulary
from ...ops.planning.options import Options
from ...ops.planning.planner import make_plan
from ...ops.quantize.quantizer import rotation_for
from ...ops.reports.format_comparison import RIVALS
from ..host import compat
from ..loading.model_source import model_source

_CHUNK = 1 << 24  # weights in a float32 temporary


def _int8(weight: Tensor) -> Tensor:
    """Rotated, with a scale for each row: the rounding that activations get."""
    rotation = rotation_for(weight.shape[1]) or 1
    values, scales = quantize_activations(weight, rotation)
    return codec.rotate(values * scales[:, None], rotation)


FORMATS = {"INT8": _int8, "FP8": RIVALS["FP8"].rounded, "INT4": RIVALS["INT4 group 32"].rounded}


def _rounded(rounding: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    result = torch.empty_like(weight)
    for rows in spans(len(weight), _CHUNK // weight.shape[1]):
        result[rows] = rounding(weight[rows].float())
    return result


def _usual_weights(patcher: Any) -> list[str]:
    """The patch keys of the Linear weights that a conversion of this model would quantize."""
    keys = []
    for prefix, network in compat.networks(patcher):
        try:
            plan = make_plan(model_source(patcher, prefix, network), Options())
        except W6A8Error:  # nothing in this network can be quantized
            continue
        layers = [planned.name for planned, _ in plan.conversions().values()]
        keys += [f"{prefix}{layer}.weight" for layer in layers if not (is_vocabulary(layer) or is_bank(layer))]
    return keys


def make(original: Any) -> tuple[dict[str, Any], str]:
    """Clones of a MODEL or CLIP by format, and a sentence on how they were made, or on why there are none."""
    patcher = compat.patcher_of(original)
    weights = (weight for weight in patcher.model.parameters() if weight.dim() > 1)
    if any(isinstance(weight, QuantizedTensor) or weight.dtype.itemsize == 1 for weight in weights):
        return {}, "A is quantized already. To see how B stands against other formats, connect the 16-bit original."
    if not (keys := _usual_weights(patcher)):
        return {}, "A has no layers that would be quantized, so there are no other formats to measure."
    clones = {name: original.clone() for name in FORMATS}
    for name, clone in clones.items():
        for key in keys:
            compat.patcher_of(clone).add_weight_wrapper(key, partial(_rounded, FORMATS[name]))
    return clones, f"{', '.join(FORMATS)}: A with the weights of {counted(len(keys), 'layer')} rounded to that format."
