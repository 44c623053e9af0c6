"""What loading, offloading and dynamic VRAM hang on a module. A copy of a model must start without it.

Copied, it would point into the VRAM and the pinned RAM of the original. ComfyUI makes it again at each load.
What has been read in ComfyUI is known by its name, and anything else by what it holds.
"""

from __future__ import annotations

import ctypes
import gc
import re
import types
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.log import warn_once

_KNOWN = re.compile(
    r"_v|_v_\w+|_pins?|_pin_\w+|_prefetch(_ring\w*)?|_comfy_graph\w*|seed_key|(weight|bias)_(lowvram_)?function"
    r"|dynamic_(vbars|pins|patchers)|comfy_patched_weights|prev_comfy_cast_weights|comfy_force_cast_weights"
    r"|model_(loaded_weight_memory|lowvram|offload_buffer_memory)|lowvram_patch_counter|current_weight_patches_uuid"
    r"|_comfy_cross_step_state|w6a8_(block|ledger)"
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ALLOCATOR = "comfy_aimdo"  # the package whose objects own the memory of dynamic VRAM
# The signature of a page is a ctypes array.
_HANDLES = (ctypes.Array, torch.cuda.CUDAGraph, torch.Stream, torch.Event, torch.cuda.Event)
_NEVER_COPIED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def _is_borrowed(tensor: Tensor) -> bool:
    """Whether it views VRAM or pinned RAM that torch does not own. Any other tensor is safe to copy."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    if storage.resizable():
        return False
    return not tensor.is_cpu or hasattr(storage, "_comfy_hostbuf") or tensor.is_pinned()


def _holds_loaded_memory(attribute: Any, settled: Container[int]) -> bool:
    waiting, seen = [attribute], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or id(value) in settled or isinstance(value, _NEVER_COPIED):
            continue
        seen.add(id(value))
        if isinstance(value, _HANDLES) or type(value).__module__.partition(".")[0] == _ALLOCATOR:
            return True
        if isinstance(value, Tensor):
            if _is_borrowed(value):
                return True
            waiting += vars(value).values()  # the parts of a quantized one
        elif not hasattr(type(value), "__deepcopy__"):  # or it knows what its copy needs
            waiting += gc.get_referents(value)
    return False


def without_load_state(attributes: dict[str, Any], settled: Container[int]) -> dict[str, Any]:
    """Those that a copy gets. `settled` has the ids of the objects whose copies are seen to, such as the modules."""
    kept = {}
    for name, value in attributes.items():
        if _KNOWN.fullmatch(name):
            continue
        if name in _OF_EVERY_MODULE or not _holds_loaded_memory(value, settled):
            kept[name] = value
        else:
            warn_once(
                f"the copy of the model is made without the attribute {name}, which holds VRAM or pinned RAM of a "
                "loaded model. If the copy fails, update the pack or use its loader."
            )
    return kept
