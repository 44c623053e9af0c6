"""Notice that another node has hooked, patched or replaced a part of a block."""

from __future__ import annotations

from operator import attrgetter, contains, is_
from typing import Any

from torch import nn

from ...host import compat
from ...layers.linear import W6A8Linear
from .code_watch import methods_of, watch_of

_children_of = attrgetter("_modules")
_hooks_of, _pre_hooks_of = attrgetter("_forward_hooks"), attrgetter("_forward_pre_hooks")
_SETTINGS_OF_TORCH = ("eps", "approximate", "normalized_shape", "p")


def _only_settings_differ(children: dict[str, Any], before: dict[str, Any]) -> bool:
    """A LoRA may replace the attention setting. The fused form passes on whichever is there."""
    return children | {compat.ATTENTION_SETTING: None} == before | {compat.ATTENTION_SETTING: None}


def overrides(module: nn.Module, method: str) -> bool:
    """Taking a patch back leaves the class's own method on the instance."""
    own = vars(module).get(method)
    return own is not None and own != getattr(type(module), method).__get__(module)


def stock_class(module: nn.Module) -> Any:
    return vars(type(module)).get("w6a8_stock", type(module))


class Parts:
    """What a block was made of when the pack took it over."""

    def __init__(self, block: nn.Module) -> None:
        members = {name: m for name, m in block.named_modules() if not name.endswith(compat.ATTENTION_SETTING)}
        self._names = list(members)[1:]
        self._modules: list[Any] = list(members.values())[1:]
        self._kinds = list(map(type, self._modules))
        self._layers = {m: name for name, m in members.items() if type(m) is W6A8Linear}
        self._code = watch_of(frozenset((stock_class(block), *self._kinds)))

        self._parents = [*self._modules, block]
        self._children = list(map(dict, map(_children_of, self._parents)))

        # Each list has one entry for every setting, or for every method that an instance could override.
        read = self._code.names_read.union(_SETTINGS_OF_TORCH)
        settings = [(m, name) for m in self._parents for name in read & vars(m).keys() if _is_setting(vars(m)[name])]
        self._setting_owners, self._setting_names = [m for m, _ in settings], [name for _, name in settings]
        self._settings = list(map(getattr, self._setting_owners, self._setting_names))
        methods = [(m, name) for m in self._parents for name in methods_of(stock_class(m))]
        methods.remove((block, "forward"))
        self._method_owners, self._method_names = [m for m, _ in methods], [name for _, name in methods]

        flags = tuple(item for item in vars(block).items() if type(item[1]) is bool)
        kinds = tuple(kind.__name__ for kind in self._kinds)
        has_weight = tuple(module._parameters.get("weight") is not None for module in self._modules)
        self.structure = hash((stock_class(block), flags, kinds, has_weight, *self._names, *self._layers.values()))

    def _are_untouched(self) -> bool:
        """It is asked at every call, so its loops all run in C."""
        return (
            list(map(_children_of, self._parents)) == self._children
            and list(map(type, self._modules)) == self._kinds
            and not any(map(_hooks_of, self._modules))
            and not any(map(_pre_hooks_of, self._modules))
            and not any(map(contains, map(vars, self._method_owners), self._method_names))
            and all(map(is_, map(dict.get, map(vars, self._setting_owners), self._setting_names), self._settings))
        )

    def _name(self, module: nn.Module, member: str) -> str:
        return ".".join(filter(None, ([*self._names, ""][self._parents.index(module)], member)))

    def changed(self) -> str:
        """The name of such a part, function or setting. Empty if there is none."""
        if function := self._code.replaced():
            return function
        if compat.has_global_hooks():
            return "every module"
        if self._are_untouched():
            return ""

        for name, module, kind in zip(self._names, self._modules, self._kinds, strict=True):
            if compat.is_watched(module) or type(module) is not kind:
                return name
        for name, parent, before in zip([*self._names, "a part"], self._parents, self._children, strict=True):
            if not _only_settings_differ(parent._modules, before):
                return name
        for module, method in zip(self._method_owners, self._method_names, strict=True):
            if overrides(module, method):
                return self._name(module, method)
        for module, name, before in zip(self._setting_owners, self._setting_names, self._settings, strict=True):
            if type(now := vars(module).get(name)) is not type(before) or now != before:
                return self._name(module, name)
        return ""

    def free_layers(self, changed: str) -> dict[W6A8Linear, str]:
        """The packed layers that may run before or after their call, with their names.

        Not those within a hook or a replaced `forward`, which may set a weight up for just that call.
        """
        if not changed:
            return self._layers
        members = zip(self._names, self._modules, strict=True)
        watched = tuple(f"{name}." for name, module in members if compat.is_watched(module))
        return {layer: name for layer, name in self._layers.items() if not f"{name}.".startswith(watched)}


def _is_setting(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str) or callable(value)
