"""How long each packed Linear takes, timed alone at the size of its last input."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable
from typing import Any

import comfy.model_management
import torch

from ... import kernels
from ...ops.tensor import layout
from ..layers.linear import W6A8Linear

_MOST_ROWS_ON_GPU, _MOST_ROWS_ON_CPU = 4096, 256  # from here on, the time is in proportion to the rows
_ROUNDS = 3
_WORK_VRAM = 1 << 30


class LayerTimes:
    """Layers of one shape and format are timed once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[Hashable, float] = {}

    def __call__(self, layer: Any) -> float | None:
        """None for a layer that has not run on the pack's kernels."""
        shape = getattr(layer.calls, "shape", ()) if isinstance(layer, W6A8Linear) else ()
        if not shape or not (rows := math.prod(shape[:-1])):
            return None
        timed_rows = min(rows, _MOST_ROWS_ON_CPU if self._device.type == "cpu" else _MOST_ROWS_ON_GPU)
        key = layer.format, tuple(layer.weight.shape), timed_rows
        if key not in self._seconds:
            self._seconds[key] = self._measure(layer, timed_rows)
        return self._seconds[key] * rows / timed_rows

    def _measure(self, layer: W6A8Linear, rows: int) -> float:
        device = self._device
        if device.type != "cpu" and not self._seconds:
            comfy.model_management.free_memory(_WORK_VRAM, device)
        weight = layer.unpatched_weight.to(device)
        x = torch.randn(rows, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(device, weight.dtype)
        packed, least = layout.unwrap(weight), math.inf
        for _ in range(1 + _ROUNDS):  # the first may compile
            torch.get_device_module(device).synchronize()
            began = time.perf_counter()
            kernels.linear(x, packed)
            torch.get_device_module(device).synchronize()
            least = min(least, time.perf_counter() - began)
        return least
