"""Check and time the kernels of a model while its node runs, or before it generates text.

In the middle of a forward, VRAM is taken, models must not be moved, and newer hosts record every allocation.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import comfy.model_management
import torch
from torch import nn

from ...kernels import codec, dispatch, ranking
from ...kernels.log import warn_once
from ...kernels.types import DispatchKey
from ...ops.tensor import layout
from ..host import compat
from .base import PackedLayer

dispatch.unrecorded = compat.outliving_the_block  # for a dtype or an operation that only the forward reveals


def _make_tables(layers: list[PackedLayer], device: torch.device) -> None:
    """Dequantizing and the reference path keep these for good."""
    for rotation in {layer.format.rotation for layer in layers}:
        codec.hadamard(rotation, device)
    codec.scale_values(torch.zeros(1, dtype=torch.uint8, device=device))


def _input_dtype(patcher: Any, layer: PackedLayer) -> torch.dtype:
    if hasattr(patcher.model, "get_dtype_inference"):
        return patcher.model.get_dtype_inference()
    return torch.float32 if patcher.is_clip else layer.weight.dtype


def dispatch_keys(patcher: Any) -> list[DispatchKey]:
    """Those that the model's first pass will need."""
    layers = [m for m in patcher.model.modules() if isinstance(m, PackedLayer) and not m._full_precision_mm]
    keys = (
        dispatch.key_of(patcher.load_device, _input_dtype(patcher, m), layout.unwrap(m.weight).spec) for m in layers
    )
    return list(dict.fromkeys(keys))


def generation_keys(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[DispatchKey]:
    """A table is among them, as it may be the head too."""
    layers = [m for m in model.modules() if isinstance(m, PackedLayer) and not m._full_precision_mm_config]
    return list(dict.fromkeys(dispatch.key_of(device, dtype, layout.unwrap(m.weight).spec) for m in layers))


def _check(keys: Iterable[DispatchKey]) -> None:
    for key in keys:
        if notice := dispatch.route(key, dispatch.forced()).notice:
            warn_once(notice)


def warm_up_generation(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """The model is loaded, so no room is made: ComfyUI has set some aside for the forward."""
    _check(generation_keys(model, device, dtype))


def warm_up(patcher: Any) -> None:
    if patcher.load_device.type != "cuda":
        return
    _make_tables([layer for layer in patcher.model.modules() if isinstance(layer, PackedLayer)], patcher.load_device)

    token = ranking.make_room.set(comfy.model_management.free_memory)
    try:
        _check(dispatch_keys(patcher))
    finally:
        ranking.make_room.reset(token)
