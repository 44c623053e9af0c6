"""Compile a model's kernels while it is read. Check and time them while its node runs, or before it generates text.

In the middle of a forward, VRAM is taken, models must not be moved, and newer ComfyUIs record every allocation.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...kernels import codec, dispatch, ranking
from ...kernels.log import warn_once
from ...kernels.operands import DTYPES
from ...kernels.types import ROTATIONS, DispatchKey, WeightSpec
from ...ops.tensor import layout
from ..host import compat
from .base import PackedLayer

dispatch.unrecorded = compat.outliving_the_block  # for a dtype or an operation that only the forward reveals


class LayerFormat(Protocol):
    @property
    def bits(self) -> int: ...
    @property
    def rotation(self) -> int: ...


def start_compiling(device: torch.device, shapes: Iterable[tuple[LayerFormat, int, int, torch.dtype]]) -> None:
    """For the (format, N, K, dtype of the input) of each layer that a model will have. It returns at once.

    Only the CPU works meanwhile, so weights can be quantized beside it. Layers that are not rotated are passed over.
    """
    if device.type != "cuda":
        return
    widest: dict[DispatchKey, int] = {}
    for stored, _, k, dtype in shapes:
        if stored.rotation in ROTATIONS and dtype in DTYPES:
            key = DispatchKey(device, dtype, stored.rotation, bits=stored.bits)
            widest[key] = max(k, widest.get(key, 0))
    for key, k in widest.items():
        dispatch.start_compiling(key, k)


def _make_tables(layers: list[PackedLayer], device: torch.device) -> None:
    """Dequantizing and the reference path keep these for good."""
    for rotation in {layer.format.rotation for layer in layers}:
        codec.hadamard(rotation, device)
    codec.scale_values(torch.zeros(1, dtype=torch.uint8, device=device))


def _input_dtype(patcher: Any, layer: PackedLayer) -> torch.dtype:
    if hasattr(patcher.model, "get_dtype_inference"):
        return patcher.model.get_dtype_inference()
    return torch.float32 if patcher.is_clip else layer.weight.dtype


def _inputs(patcher: Any) -> list[tuple[WeightSpec, torch.dtype]]:
    """Of each layer that runs on the kernels: its weight, and the dtype of its input."""
    layers = [m for m in patcher.model.modules() if isinstance(m, PackedLayer) and not m._full_precision_mm]
    return [(layout.unwrap(layer.weight).spec, _input_dtype(patcher, layer)) for layer in layers]


def dispatch_keys(patcher: Any) -> list[DispatchKey]:
    """Those that the model's first pass will need."""
    return list(dict.fromkeys(dispatch.key_of(patcher.load_device, dtype, spec) for spec, dtype in _inputs(patcher)))


def generation_keys(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[DispatchKey]:
    """A table is among them, as it may be the head too."""
    layers = [m for m in model.modules() if isinstance(m, PackedLayer) and not m._full_precision_mm_config]
    return list(dict.fromkeys(dispatch.key_of(device, dtype, layout.unwrap(m.weight).spec) for m in layers))


def _check(keys: Iterable[DispatchKey]) -> None:
    for key in keys:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if notice := dispatch.route(key, dispatch.forced()).notice:
            warn_once(notice)


def warm_up_generation(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """The model is loaded, so no room is made: ComfyUI has set some aside for the forward."""
    _check(generation_keys(model, device, dtype))


def _warn_of_other_rotations(model: nn.Module) -> None:
    """Such as 16, in an INT8 model whose width is no multiple of 64."""
    weights = [getattr(module, "weight", None) for module in model.modules() if not isinstance(module, PackedLayer)]
    params = [weight._params for weight in weights if isinstance(weight, QuantizedTensor)]
    for rotation, count in Counter(
        each.convrot_groupsize for each in params if getattr(each, "convrot", False)
    ).items():
        if rotation not in ROTATIONS:
            warn_once(
                f"the pack has no kernel for a rotation of {rotation}, so ComfyUI runs {count} of the model's layers "
                "itself, as a stock loader would."
            )


def warm_up(patcher: Any) -> None:
    _warn_of_other_rotations(patcher.model)
    if patcher.load_device.type != "cuda":
        return
    start_compiling(patcher.load_device, [(spec, spec.n, spec.k, dtype) for spec, dtype in _inputs(patcher)])
    _make_tables([layer for layer in patcher.model.modules() if isinstance(layer, PackedLayer)], patcher.load_device)

    token = ranking.make_room.set(comfy.model_management.free_memory)
    try:
        _check(dispatch_keys(patcher))
    finally:
        ranking.make_room.reset(token)
