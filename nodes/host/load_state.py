"""What loading, offloading and dynamic VRAM hang on a module. A copy of a model must start without it.

Copied, it would point into the VRAM and the pinned RAM of the original. ComfyUI makes it again at each load.
"""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn

from ...kernels.log import warn_once
from . import version_check

# Of the versions that have been run or read.
_KNOWN = re.compile(
    r"_v|_v_\w+|_pins?|_pin_\w+|_prefetch|_comfy_graph\w*|seed_key|(weight|bias)_(lowvram_)?function"
    r"|dynamic_(vbars|pins|patchers)|comfy_patched_weights|prev_comfy_cast_weights|comfy_force_cast_weights"
    r"|model_(loaded_weight_memory|lowvram|offload_buffer_memory)|lowvram_patch_counter|current_weight_patches_uuid"
    r"|_comfy_cross_step_state|w6a8_(block|ledger)"
)
_LOADING_CODE = ("model_patcher", "model_management", "model_prefetch", "memory_management", "pinned_memory", "ops")
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SETTINGS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@cache
def _assigned_in(module_name: str) -> frozenset[str]:
    """The attributes that a Python module sets on objects other than `self`."""
    source = inspect.getsource(sys.modules[module_name]) if module_name in sys.modules else ""
    found = re.findall(r'(?<!\bself)\.(\w+) = |\bsetattr\([^,()]+, "(\w+)",', source)
    return frozenset(assigned or named for assigned, named in found)


@cache
def _assigned_by(kind: type) -> frozenset[str]:
    """The attributes that the methods of a class and of its bases set."""
    methods = [
        inspect.unwrap(member) for base in kind.__mro__ for member in vars(base).values() if inspect.isfunction(member)
    ]
    steps = (step for method in methods if inspect.isfunction(method) for step in dis.get_instructions(method))
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def _may_be_new(name: str, value: Any) -> bool:
    """A public setting holds nothing of the original's, and on an unloaded model it is true of a copy too."""
    is_private = name.startswith("_") and not name.endswith("_comfy_model_dtype")  # that starts as its tensor does
    if name in _OF_EVERY_MODULE or (isinstance(value, _SETTINGS) and not is_private):
        return False
    if any(name in _assigned_in(f"comfy.{part}") for part in _LOADING_CODE):
        return True
    # It may be another pack's instead. A function is, as a rule: the forward that the pack has replaced.
    return is_private and not callable(value) and version_check.is_unread_host()


def without_load_state(module: nn.Module, kinds: Iterable[type]) -> dict[str, Any]:
    """The attributes that a copy of `module` gets. `kinds` are the classes of its model, which may set each other's."""
    state = {name: value for name, value in vars(module).items() if not _KNOWN.fullmatch(name)}
    for name in [name for name, value in state.items() if _may_be_new(name, value)]:
        if not (hasattr(type(module), name) or any(name in _assigned_by(kind) for kind in kinds)):
            del state[name]
            warn_once(
                f"the copy of the model is made without the attribute {name}, which looks like state of this "
                "ComfyUI that the pack does not know. If the copy fails, update the pack or use its loader."
            )
    return state
