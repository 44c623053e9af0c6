"""Check and time the kernels of a model while its node runs.

In the middle of a forward, VRAM is taken, models must not be moved, and newer hosts record every allocation.
"""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch

from ...kernels import autotune, codec, dispatch
from ...kernels.log import warn_once
from ...ops.tensor import layout
from ..layers.base import PackedLayer


def _make_tables(layers: list[PackedLayer], device: torch.device) -> None:
    """Dequantizing and the reference path keep these for good."""
    for rotation in {layer.format.rotation for layer in layers}:
        codec.hadamard(rotation, device)
    codec.scale_values(torch.zeros(1, dtype=torch.uint8, device=device))


def warm_up(patcher: Any) -> None:
    device, model = patcher.load_device, patcher.model
    if device.type != "cuda":
        return
    dtype = model.get_dtype_inference() if hasattr(model, "get_dtype_inference") else torch.float32
    layers = [layer for layer in model.modules() if isinstance(layer, PackedLayer)]
    specs = [layout.unwrap(layer.weight).spec for layer in layers if not layer._full_precision_mm]
    keys = dict.fromkeys(dispatch.key_of(device, dtype, spec) for spec in specs)
    _make_tables(layers, device)

    token = autotune.make_room.set(comfy.model_management.free_memory)
    try:
        for key in keys:
            if notice := dispatch.route(key, dispatch.forced()).notice:
                warn_once(notice)
    finally:
        autotune.make_room.reset(token)
