"""The results of a traced call that have a form, and the placeholders for those that are not computed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .forms import Form, Product, is_made_from, parts_of
from .hints import Hints, Step
from .operations import METADATA, Operation


class Value:
    """It does not keep the tensor that the block holds, whose end tells that the block is done with it."""

    __slots__ = ("ancestors", "base", "compute", "form", "held", "layout", "real", "step", "uses")
    held: weakref.ref[Tensor]

    def __init__(self, form: Form, step: Step, layout: Tensor | None = None) -> None:
        self.form, self.step = form, step
        self.ancestors: tuple[Step, ...] = ()  # whose results computing it would read
        self.base = step  # the step whose result it is a view of, or its own
        self.layout = layout  # see `Arranged`. None while it is the form's rows in their order
        self.uses = 0
        self.compute: Callable[[], Tensor] | None = None  # while a placeholder stands for it
        self.real: Tensor | None = None  # what `compute` gave

    def use(self) -> None:
        """A pattern has taken its form."""
        self.step.is_used = True
        self.uses += 1
        if self.uses > 1:  # each use would run the layers in it
            for part in parts_of(self.form):
                if isinstance(part, Product):
                    part.step.want()

    def computed(self) -> Tensor:
        if self.compute is not None:
            self.real, self.compute = self.compute(), None
        assert self.real is not None
        return self.real


class Placeholder(Tensor):
    """It has no memory. An operation that the trace misses gets the real tensor all the same."""

    # Plain attributes, which the block reads without a turn through the trace.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    value: Value
    values: Any

    @staticmethod
    def __new__(cls: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.shape, self.dtype, self.device = shape, dtype, device
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = without_placeholders((args, kwargs or {}))
        return function(*args, **kwargs)


def without_placeholders(tree: Any) -> Any:
    return tree_map_only(Placeholder, lambda placeholder: placeholder.values.real(placeholder), tree)


def _for_later(operand: Any) -> Any:
    return operand.value if type(operand) is Placeholder else operand


def _now(operand: Any) -> Any:
    operand = _for_later(operand)
    return operand.computed() if type(operand) is Value else operand


def _run(function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    args, kwargs = Operation(function, args, kwargs).mapped(_now)
    return function(*args, **kwargs)


class Values:
    """Those that the block still holds, by the id of their tensors."""

    def __init__(self, hints: Hints, kind: Hashable) -> None:
        self.live: dict[int, Value] = {}
        self.has_placeholders = False
        self._hints, self._last = hints, hints.start(kind)
        self._new_steps: list[Step] = []

    def next_step(self, match: Hashable) -> Step:
        step = self._last = self._last.following.get(match) or self._hints.after(self._last, match)
        if not step.is_known:
            self._new_steps.append(step)
        return step

    def form(self, operand: Any) -> Form | None:
        """None too where views have rearranged its rows."""
        value = self.live.get(id(operand))
        return None if value is None or value.layout is not None else value.form

    def is_unshared(self, tensor: Tensor) -> bool:
        """Whether a write to a tensor with a form changes nothing else."""
        value = self.live[id(tensor)]
        return not value.uses and value.base is value.step

    def use(self, tensor: Tensor) -> None:
        if (value := self.live.get(id(tensor))) is not None:
            value.use()

    def real(self, operand: Any) -> Any:
        """The tensor itself, for something that may do anything with it. It and its views lose their forms."""
        if (value := self.live.get(id(operand))) is not None:
            self._give_up(value)
        return operand.value.computed() if type(operand) is Placeholder else operand

    def _give_up(self, value: Value) -> None:
        for key, other in list(self.live.items()):
            is_same_memory = other.base is value.base
            if is_same_memory or (other.compute is not None and value.base in other.ancestors):
                other.step.want()
                if other.compute is not None:
                    other.computed()
            if is_same_memory:
                self.live.pop(key, None)

    def before_write(self, memory: int) -> None:
        for value in list(self.live.values()):
            if is_made_from(value.form, memory):
                self._give_up(value)

    def give_up_all(self) -> None:
        for value in list(self.live.values()):
            self._give_up(value)

    def settle(self) -> None:
        """At the block's end. What outlives it must be a real tensor."""
        self.give_up_all()
        for step in self._new_steps:
            step.settle()

    def result_of(
        self, operation: Operation, form: Form, shape: torch.Size, dtype: torch.dtype, layout: Tensor | None = None,
        is_view: bool = False,
    ) -> Tensor:  # fmt: skip
        """What the block gets from an operation that a pattern has matched. The form has taken all its operands."""
        step = self.next_step(operation.function)
        value = Value(form, step, layout)
        made_from = []
        for parent in map(self.live.get, map(id, operation.operands)):
            if parent is not None:
                parent.use()
                made_from.append(parent.step)
                value.ancestors += (parent.step, *parent.ancestors)
                value.base = parent.base if is_view else step
        step.made_from = made_from

        compute = partial(_run, operation.function, *operation.mapped(_for_later))
        if not operation.writes:
            return self.hand_out(value, compute, shape, dtype, operation.operands[0].device)

        target = operation.args[0]
        if type(target) is Placeholder:
            target.value, value.compute = value, compute
            if step.is_wanted or not step.is_known:
                value.computed()
        else:
            compute()
        return self._hold(target, value)

    def hand_out(
        self, value: Value, compute: Callable[[], Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        if value.step.is_wanted or not value.step.is_known:
            return self._hold(compute(), value)
        placeholder = Placeholder(shape, dtype, device)
        placeholder.value, placeholder.values, value.compute = value, self, compute
        self.has_placeholders = True
        return self._hold(placeholder, value)

    def _hold(self, tensor: Tensor, value: Value) -> Tensor:
        self.live[id(tensor)] = value
        value.held = weakref.ref(tensor, partial(self.live.pop, id(tensor)))
        return tensor

    def assign(self, tensor: Tensor, result: Tensor) -> Tensor:
        """Make `result` the content of a tensor that has a form, and that was unshared."""
        value = self.live.pop(id(tensor))
        if type(tensor) is not Placeholder:
            return tensor.copy_(result)
        value.real, value.compute = result, None
        return result
