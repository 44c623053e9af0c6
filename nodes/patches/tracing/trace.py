"""One call of a block under the eyes of the patterns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....kernels.devices import is_out_of_memory
from ....ops.errors import W6A8Error
from ...layers.linear import W6A8Linear
from .forms import Product, Repeated, RowVectors, memory_of
from .hints import Hints
from .launches import Launches
from .operations import METADATA, Operation
from .values import Values

_PLAIN_TENSORS = (Tensor, nn.Parameter)


class Pattern(NamedTuple):
    match: Callable[[Trace, Operation], Any]  # the result, or NotImplemented, and then no tensor has changed
    functions: Sequence[Any]  # of torch's, that it looks at
    starts: bool = False  # it may match where no operand has a form


class Trace(TorchFunctionMode):
    def __init__(
        self, patterns: Mapping[Any, Pattern], hints: Hints, kind: Hashable, layers: Mapping[W6A8Linear, str]
    ) -> None:
        super().__init__()
        self.values, self.launches = Values(hints, kind), Launches(layers)
        self.failure: Exception | None = None  # of a pattern. None was tried after it
        self._patterns = patterns

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or function in METADATA:
            return function(*args, **kwargs) if kwargs else function(*args)
        operation = Operation(function, args, kwargs or {})
        has_forms = not self.values.live.keys().isdisjoint(map(id, operation.operands))
        pattern = self._patterns.get(function)
        if pattern is None or not (has_forms or pattern.starts):
            return self._run_as_it_is(operation, has_forms)

        try:
            result = pattern.match(self, operation)
        except Exception as error:
            if isinstance(error, W6A8Error) or is_out_of_memory(error):
                raise
            if operation.written():  # which may be half done
                self.failure = error
                raise
            result = self._run_as_it_is(operation, has_forms)  # if this raises too, the fault is the block's
            self.failure, self._patterns = error, {}
        return self._run_as_it_is(operation, has_forms) if result is NotImplemented else result

    def _run_as_it_is(self, operation: Operation, has_forms: bool) -> Any:
        args, kwargs = operation.mapped(self.values.real) if has_forms else (operation.args, operation.kwargs)
        if operation.writes or "out" in kwargs:
            self.before_write(*map(self.values.real, operation.written()))
        try:
            return operation.function(*args, **kwargs)
        except RuntimeError:
            if operation.function is Tensor.view and memory_of(args[0]) in self.launches.restrided:
                return Tensor.reshape(*args)
            raise

    def before_write(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if type(tensor) in _PLAIN_TENSORS and not tensor.is_sparse:  # no form is made from any other
                self.values.before_write(memory := memory_of(tensor))
                self.launches.before_write(memory)

    def settle(self) -> None:
        self.values.settle()
        self.launches.settle()

    # What patterns make their forms of.

    def tensor(self, operand: Any) -> Tensor | None:
        """The real tensor, if it is one that kernels can read."""
        operand = self.values.real(operand)
        is_plain = type(operand) in _PLAIN_TENSORS and operand.is_floating_point() and not operand.is_sparse
        return operand if is_plain and operand.ndim and operand.numel() else None

    def source(self, operand: Any) -> Tensor | Product | None:
        """The same, or a layer's output that need not exist."""
        form = self.values.form(operand)
        return form if isinstance(form, Product) and not form.step.is_wanted else self.tensor(operand)

    def weight(self, operation: Operation, operand: Any, of: Tensor) -> Tensor | None:
        """One value for each column. One that ComfyUI has cast lies in a buffer that the next layer takes over."""
        tensor = self.tensor(operand)
        if tensor is None or tensor.shape != of.shape[-1:] or tensor.device != of.device:
            return None
        if type(tensor) is nn.Parameter:
            return tensor
        operation.replace(operand, copy := tensor.clone())
        return copy

    def row_vectors(self, operation: Operation, operand: Any, of: Tensor) -> RowVectors | None:
        if isinstance(form := self.values.form(operand), Repeated):
            self.values.use(operand)
            return as_row_vectors(form, of)
        tensor = self.tensor(operand)
        if tensor is not None and tensor.ndim == 1:
            tensor = self.weight(operation, operand, of)
        return None if tensor is None else as_row_vectors(tensor, of)


def as_row_vectors(tensor: Tensor | Repeated, of: Tensor) -> RowVectors | None:
    """None unless it broadcasts to the shape of `of`, and has its width."""
    full: tuple[int, ...] = of.shape
    if isinstance(tensor, Repeated):
        frames = tensor.source.shape[1]
        if len(full) != 3 or frames * tensor.times != full[1]:
            return None
        tensor, full = tensor.source, (full[0], frames, full[2])

    shape = tensor.shape
    if len(shape) > len(full) or shape[-1] != full[-1] or tensor.device != of.device:
        return None
    outer, varying = (1,) * (len(full) - len(shape)) + shape[:-1], 0
    for axis, size in enumerate(outer):
        if size != 1:
            if size != full[axis]:
                return None
            varying = axis + 1
    return RowVectors(tensor if len(shape) == len(full) else tensor.view(*outer, -1), full[:varying])
