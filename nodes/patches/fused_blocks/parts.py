"""Notice that another node has hooked, patched or replaced a part of a block."""

from __future__ import annotations

from itertools import repeat
from operator import attrgetter, contains
from typing import Any

from torch import nn

from ...host import compat

_PACK = __name__.rpartition(".nodes.")[0]
_forward_of, _children_of = attrgetter("forward"), attrgetter("_modules")
_hooks_of, _pre_hooks_of = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")


def is_stock(function: Any) -> bool:
    """By where its code was written: a wrapper may borrow the name of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("comfy.", "torch.", f"{_PACK}."))


def _only_settings_differ(children: dict[str, Any], before: dict[str, Any]) -> bool:
    """A LoRA may replace the attention setting. The fused form passes on whichever is there."""
    return children | {compat.ATTENTION_SETTING: None} == before | {compat.ATTENTION_SETTING: None}


class Parts:
    """What a block was made of when the pack took it over."""

    def __init__(self, block: nn.Module) -> None:
        members = {name: m for name, m in block.named_modules() if not name.endswith(compat.ATTENTION_SETTING)}
        self._names = list(members)[1:]
        self._modules: list[Any] = list(members.values())[1:]
        self._kinds = list(map(type, self._modules))
        self._forwards = list(map(_forward_of, self._kinds))
        self._foreign = next((n for n, f in zip(self._names, self._forwards, strict=True) if not is_stock(f)), "")

        self._parents = [*self._modules, block]
        self._children = list(map(dict, map(_children_of, self._parents)))

        flags = tuple(item for item in vars(block).items() if type(item[1]) is bool)
        kinds = tuple(kind.__name__ for kind in self._kinds)
        has_weight = tuple(module._parameters.get("weight") is not None for module in self._modules)
        self.structure = hash((type(block), flags, kinds, has_weight, *self._names))

    def _are_untouched(self) -> bool:
        """It is asked at every call, so its loops all run in C."""
        return (
            list(map(_children_of, self._parents)) == self._children
            and list(map(type, self._modules)) == self._kinds
            and list(map(_forward_of, self._kinds)) == self._forwards
            and not any(map(_hooks_of, self._modules))
            and not any(map(_pre_hooks_of, self._modules))
            and not any(map(contains, map(vars, self._modules), repeat("forward")))
        )

    def changed(self) -> str:
        """The name of such a part. Empty if there is none."""
        if self._foreign or compat.has_global_hooks():
            return self._foreign or "every module"
        if self._are_untouched():
            return ""
        for name, module, kind, forward in zip(self._names, self._modules, self._kinds, self._forwards, strict=True):
            if compat.is_watched(module) or type(module) is not kind or _forward_of(kind) is not forward:
                return name
        for name, parent, before in zip([*self._names, "a part"], self._parents, self._children, strict=True):
            if not _only_settings_differ(parent._modules, before):
                return name
        return ""
