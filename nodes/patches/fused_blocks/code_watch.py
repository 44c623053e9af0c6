"""Notice that another pack has replaced a method or a helper that a block's code calls."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from ...host.compat import PACKAGE

_STOCK_PACKAGES = {"comfy", "comfy_kitchen", "torch", *sys.stdlib_module_names}
_LIBRARIES = Path(torch.__file__).parents[1]
_MODEL_CODE = ("comfy.ldm.", "comfy.text_encoders.", "comfy.rmsnorm")
# Hand-written blocks call these themselves, so whatever stands under such a name runs.
_CALLED_AS_THEY_ARE = ("optimized_attention", "cast_", "uncast_", "get_ada_values")


def _home(function: Any) -> str:
    """The module in which its code was written. A wrapper may borrow the name and module of what it wraps."""
    function = getattr(function, "__func__", function)
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__


def _is_stock(function: Any, name: str) -> bool:
    """Whether it is ComfyUI's or the pack's, or one that ComfyUI has imported from a library under this name."""
    home = _home(function)
    if hasattr(function, "__wrapped__") and not _is_stock(function.__wrapped__, name):
        return False
    if home.startswith(f"{PACKAGE}.") or home.partition(".")[0] in _STOCK_PACKAGES:
        return not isinstance(function, partial)
    module = sys.modules.get(home)
    return getattr(module, name, None) is function and Path(getattr(module, "__file__", "")).is_relative_to(_LIBRARIES)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@cache
def methods_of(kind: type) -> tuple[str, ...]:
    """`forward`, and all that model code defines for the class."""
    own = [base for base in kind.__mro__ if base.__module__.startswith(_MODEL_CODE)]
    names = {name for base in own for name, member in vars(base).items() if callable(member) and name[:2] != "__"}
    return tuple(sorted(name for name in names | {"forward"} if not name.startswith((*_CALLED_AS_THEY_ARE, "w6a8_"))))


class CodeWatch:
    """The functions that some classes can reach, each by its class or module and its name there."""

    def __init__(self, kinds: frozenset[type]) -> None:
        self._kinds = kinds
        self._look()

    def __deepcopy__(self, memo: dict[int, Any]) -> CodeWatch:
        return self

    def _look(self) -> None:
        places: dict[tuple[Any, str], Any] = {}
        self.names_read: set[str] = set()  # attributes among them
        for kind in self._kinds:
            for name in methods_of(kind):
                self._add(places, kind, name)
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._functions = list(places.values())
        foreign = (f"{owner.__name__}.{name}" for (owner, name), found in places.items() if not _is_stock(found, name))
        self._foreign = min(foreign, default="")

    def _add(self, places: dict[tuple[Any, str], Any], owner: Any, name: str) -> None:
        if (owner, name) in places or name.startswith(_CALLED_AS_THEY_ARE):
            return
        function = places[owner, name] = getattr(owner, name, None)
        if not isinstance(function, FunctionType) or not _home(function).startswith(_MODEL_CODE):
            return

        names = set(_names_in(function.__code__))
        self.names_read |= names
        waiting, seen = [sys.modules[_home(function)]], set()
        while waiting:
            seen.add(module := waiting.pop())
            for found in names & vars(module).keys():
                member = vars(module)[found]
                if isinstance(member, ModuleType):
                    if member not in seen and member.__name__.startswith(("comfy", "torch")):
                        waiting.append(member)
                elif callable(member) and not isinstance(member, type):
                    self._add(places, module, found)

    def replaced(self) -> str:
        """The name of a function that is not ComfyUI's. It is asked at every call, so its loop runs in C."""
        if list(map(getattr, self._owners, self._names, repeat(None))) != self._functions:
            self._look()
        return self._foreign


watch_of = cache(CodeWatch)
