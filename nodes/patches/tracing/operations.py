"""What can be told of a torch operation without knowing it."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from torch import Tensor

_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "is_meta", "layout", "requires_grad")
_METHODS = ("size", "dim", "numel", "element_size", "get_device", "is_floating_point", "__len__")
# A placeholder answers these itself.
METADATA = frozenset([*(getattr(Tensor, n).__get__ for n in _ATTRIBUTES), *(getattr(Tensor, n) for n in _METHODS)])

_IN_PLACE = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ASSIGNMENTS = {"__setitem__", "__set__", *(f"__i{name}__" for name in _IN_PLACE)}
# Whoever has a tensor's address may write there.
_EXPORTS = {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__"}
_LISTS = frozenset((list, tuple))


class Writes(Enum):
    FIRST = auto()  # of its arguments
    ANY = auto()


@lru_cache(maxsize=1024)
def _writes(function: Any) -> Writes | None:
    """Those of `torch.ops` have a schema that says so. All others say it by their name."""
    overloads = [getattr(function, n) for n in function.overloads()] if hasattr(function, "overloads") else [function]
    if any(hasattr(overload, "_schema") and overload._schema.is_mutable for overload in overloads):
        return Writes.ANY
    name = getattr(function, "__name__", "")
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name in _ASSIGNMENTS or name in _EXPORTS
    return Writes.FIRST if is_in_place else None


class Operation:
    __slots__ = ("args", "function", "kwargs", "operands", "writes")

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.writes = Writes.FIRST if kwargs and kwargs.get("inplace") is True else _writes(function)

        operands = (*args, *kwargs.values()) if kwargs else args
        if not _LISTS.isdisjoint(map(type, operands)):
            operands = tuple([item for one in operands for item in (one if type(one) in _LISTS else (one,))])
        self.operands = operands  # its arguments, and the items of those that are lists

    def mapped(self, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its args and kwargs, with `change` applied to each of the operands."""
        if self.operands is self.args:
            return tuple(map(change, self.args)), self.kwargs

        def each(argument: Any) -> Any:
            return type(argument)(map(change, argument)) if type(argument) in _LISTS else change(argument)

        return tuple(map(each, self.args)), {name: each(argument) for name, argument in self.kwargs.items()}

    def replace(self, operand: Any, other: Any) -> None:
        twin = Operation(self.function, *self.mapped(lambda one: other if one is operand else one))
        self.args, self.kwargs, self.operands = twin.args, twin.kwargs, twin.operands

    def named(self, *names: str) -> dict[str, Any]:
        """All arguments that were given, by the names of the parameters."""
        return dict(zip(names, self.args, strict=False), **self.kwargs)

    def written(self) -> list[Tensor]:
        """The tensors that it may change."""
        if self.writes is Writes.ANY:
            found = self.operands
        elif self.writes is Writes.FIRST or "out" in self.kwargs:
            target = self.kwargs["out"] if "out" in self.kwargs else (*self.args, *self.kwargs.values())[0]
            found = target if type(target) in _LISTS else (target,)
        else:
            return []
        return [tensor for tensor in found if isinstance(tensor, Tensor)]
