"""ComfyUI's bypass LoRAs as ordinary patches.

They are bound to the modules of one model. On a copy they would do nothing, and change the original instead.
"""

from __future__ import annotations

import inspect
from typing import Any

from comfy.weight_adapter import BypassInjectionManager

from ..host import compat
from .adapters import without_dora


def _manager(injection: Any) -> Any:
    held = inspect.getclosurevars(injection.inject).nonlocals.values() if inspect.isfunction(injection.inject) else ()
    return next((item for item in held if isinstance(item, BypassInjectionManager)), None)


def as_patches(subject: Any) -> Any:
    """A MODEL or CLIP that gives the same output and has no bypass LoRA."""
    injections = compat.patcher_of(subject).injections
    bypasses = {name: [*map(_manager, items)] for name, items in injections.items() if all(map(_manager, items))}
    if not bypasses:
        return subject

    compat.unload(compat.patcher_of(subject))
    subject = subject.clone()
    patcher = compat.patcher_of(subject)
    for name, managers in bypasses.items():
        patcher.remove_injections(name)
        for manager in managers:
            for layer, (adapter, strength) in manager.adapters.items():
                patcher.add_patches({f"{layer}.weight": without_dora(adapter)}, strength)  # a bypass ignores DoRA
    return subject
