"""A few rows of a loaded Linear's weight, however it is stored."""

from __future__ import annotations

from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ... import kernels
from ...ops.tensor import layout


def first_rows(layer: Any, count: int) -> Tensor:
    """In float32 on the CPU, without the patches of its model."""
    weight = layer.weight.detach()
    if layout.is_packed(weight):  # an older comfy-kitchen cannot decode it
        weight = kernels.dequantize(layout.unwrap(weight).rows(slice(count)))
    elif isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    rows = weight[:count].to("cpu", torch.float32)
    smoothing = getattr(layer, "pre_quant_scale", None)
    return rows if smoothing is None else rows * smoothing.to(rows)
