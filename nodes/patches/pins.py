"""Under dynamic VRAM, ComfyUI keeps a pinned copy of each weight that it sends to the card.

For a mapped file that is the only copy in private RAM. A layer that was quantized into RAM would be there twice.
"""

from __future__ import annotations

import weakref
from functools import cache, wraps
from typing import Any

import comfy.model_management
import comfy.pinned_memory

from ..layers.base import PackedLayer

_seen: weakref.WeakSet[PackedLayer] = weakref.WeakSet()


def _is_in_private_ram(layer: PackedLayer) -> bool:
    codes = layer.weight._qdata
    return codes.device.type == "cpu" and not hasattr(codes.untyped_storage(), "_comfy_tensor_file_slice")


def _pin_in_place(layer: PackedLayer) -> None:
    """Once, and for as long as the layer lives. Another copy of the model may have pinned the same bytes."""
    if layer in _seen:
        return
    _seen.add(layer)
    weight = layer.weight
    scales = (getattr(weight._params, name) for name in weight._params._tensor_fields())
    bias = () if layer.bias is None else (layer.bias.detach(),)  # one pageable copy would make the CPU wait for the GPU
    for tensor in filter(comfy.model_management.pin_memory, (weight._qdata, *scales, *bias)):
        weakref.finalize(layer, comfy.model_management.unpin_memory, tensor).atexit = False


@cache
def install() -> None:
    with_a_copy = comfy.pinned_memory.pin_memory

    @wraps(with_a_copy)
    def pin_memory(module: Any, subset: str = "weights", *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(module, PackedLayer) and _is_in_private_ram(module)):
            return with_a_copy(module, subset, *args, **kwargs)
        if not subset.endswith("-loaded"):  # it does not stay on the card, so it crosses the bus at every step
            _pin_in_place(module)
        return None

    comfy.pinned_memory.pin_memory = pin_memory
