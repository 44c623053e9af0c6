"""Write down the operations that reach torch and the pack's kernels in one call of a block."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....layers.one_operation import is_one_operation
from ..forms import address_of
from ..operations import METADATA, Operation
from .inputs import PLAIN_VALUES
from .recording import Instruction, NotRecordableError, Recording

# The layouts of the inputs decide their answers.
_LAYOUT = (Tensor.stride, Tensor.is_contiguous, Tensor.storage_offset, Tensor.is_sparse.__get__)  # type: ignore[attr-defined]
_QUESTIONS = METADATA | {*_LAYOUT, torch.promote_types}
# Without a write, these give their first operand back only where there is nothing to do.
_CONVERSIONS = frozenset((Tensor.to, Tensor.contiguous, Tensor.float, Tensor.type_as))

Layout = tuple[torch.Size, tuple[int, ...]]  # the shape and the strides


def _pack(kind: Callable[[Any], Any], *items: Any) -> Any:
    return kind(items)


def _may_depend_on_values(operation: Operation, results: Sequence[Tensor]) -> bool:
    """Whether the shape of its result may, as with a mask, an index, or a tensor in the place of a number."""
    tensors = [operand for operand in (*operation.operands, *results) if isinstance(operand, Tensor)]
    return "unique" in _name(operation) or not all(tensor.is_floating_point() and tensor.ndim for tensor in tensors)


def _is_view_from_the_start(operation: Operation, result: Any) -> bool:
    """Whether it only gives the memory of its first operand another shape."""
    x = operation.args[0] if operation.args else None
    if not (isinstance(x, Tensor) and isinstance(result, Tensor)) or operation.written() or not result.numel():
        return False
    return result.dtype is x.dtype and address_of(result) == address_of(x)


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride()


def _is_the_traces_own(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _name(operation: Operation) -> str:
    return getattr(operation.function, "__name__", "an operation")


class Recorder(TorchFunctionMode):
    """It lies below the trace, and so sees only what that has left or launched. It keeps no tensor alive."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self._obstacle = ""
        self._first = len(inputs)
        self._constants: list[Any] = []
        self._instructions: list[Instruction] = []
        self._slots = {id(one): slot for slot, one in enumerate(inputs)}
        self._layouts = {slot: _layout(one) for slot, one in enumerate(inputs) if isinstance(one, Tensor)}
        self._bases: dict[int, int] = {}  # the slot that each view is made from
        self._references: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **kwargs or {})
        except Exception:  # which the block may catch
            if function is not Tensor.view:  # whose operand's layout decides that
                self._obstacle = "an operation failed in them"
            raise

        if function not in _QUESTIONS and not self._obstacle:
            try:
                self._note(Operation(function, args, kwargs or {}), result)
            except NotRecordableError as error:
                self._obstacle = str(error)
        return result

    def _note(self, operation: Operation, result: Any) -> None:
        is_several = isinstance(result, tuple | list)
        results = result if is_several else () if result is None else (result,)
        if any(map(_is_the_traces_own, (*operation.args[:1], *results[:1]))):
            return
        if operation.function in _CONVERSIONS and result is operation.args[0]:
            return

        is_ours = is_one_operation(operation.function)
        if not all(isinstance(one, Tensor) for one in results) or not (results or is_ours or operation.writes):
            raise NotRecordableError(f"their code calls {_name(operation)}, which gives no tensor")
        if not is_ours and _may_depend_on_values(operation, results):
            raise NotRecordableError(f"the shape of what {_name(operation)} gives may depend on values")
        operands = tuple(map(self._slot_of, (*operation.args, *operation.kwargs.values())))
        if any(_layout(tensor) != self._layouts[self._slot_of(tensor)] for tensor in operation.written()):
            raise NotRecordableError(f"their code reshapes a tensor in place, with {_name(operation)}")
        if not is_ours and _is_view_from_the_start(operation, result):
            self._note_view(self._bases.get(operands[0], operands[0]), result)
            return

        targets = [self._hold(one) for one in results] or [self._new_slot(None)]
        target = slice(targets[0], targets[-1] + 1) if is_several else targets[0]
        strides = result.stride() if is_ours and isinstance(result, Tensor) else None
        function = inspect.unwrap(operation.function) if is_ours else operation.function  # nothing watches a replay
        self._instructions.append(Instruction(function, operands, (*operation.kwargs,), target, strides))

    def _note_view(self, base: int, view: Tensor) -> None:
        """A chain of them, which is half of a block's operations, becomes one or none."""
        if _layout(view) == self._layouts[base]:
            self._hold(view, base)
            return
        operands, slot = (base, *map(self._new_slot, _layout(view))), self._hold(view)
        self._bases[slot] = base
        self._instructions.append(Instruction(Tensor.as_strided, operands, (), slot, is_pure=True))

    def _new_slot(self, constant: Any) -> int:
        self._constants.append(constant)
        return self._first + len(self._constants) - 1

    def _hold(self, tensor: Tensor, slot: int | None = None) -> int:
        slot = self._new_slot(None) if slot is None else slot
        self._slots[id(tensor)], self._layouts[slot] = slot, _layout(tensor)
        self._references.append(weakref.ref(tensor, partial(self._slots.pop, id(tensor))))
        return slot

    def _is_constant(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(self._is_constant, value))
        if type(value) is slice:
            return self._is_constant((value.start, value.stop, value.step))
        return type(value) in PLAIN_VALUES or (type(value) is FunctionType and not value.__closure__)

    def _slot_of(self, value: Any) -> int:
        """A container gets an instruction that builds it."""
        if (slot := self._slots.get(id(value))) is not None:
            return slot
        if self._is_constant(value):
            return self._new_slot(value)

        if not isinstance(value, tuple | list):
            raise NotRecordableError(f"their code uses a {type(value).__name__} that is no argument and no parameter")
        build, operands = partial(_pack, getattr(value, "_make", type(value))), tuple(map(self._slot_of, value))
        self._instructions.append(Instruction(build, operands, (), slot := self._new_slot(None), is_pure=True))
        return slot

    def finish(self, result: Any) -> Recording:
        if self._obstacle:
            raise NotRecordableError(self._obstacle)
        slot = self._slot_of(result)
        return Recording(self._constants, self._instructions, slot)
