"""Operations that a form passes through: views, casts, and those that do nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..forms import Arranged, Gated, Joined, Normed, Product, Widened
from ..operations import Operation
from ..trace import Pattern, Trace

_SETTINGS = frozenset((int, slice, type(None), type(Ellipsis), torch.Size))  # of a view that depends on no other tensor
_NARROW = (torch.float16, torch.bfloat16)
_REORDERINGS = (Tensor.transpose, Tensor.permute, Tensor.movedim)
_AXES = torch.empty(1, 2, 3, 4, device="meta")  # each is known by its size
_NAMED_DTYPES: dict[Any, torch.dtype] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
}


def layout_of(trace: Trace, tensor: Tensor) -> Tensor:
    """Of a tensor that has a form."""
    layout = trace.values.live[id(tensor)].layout
    return torch.empty(tensor.shape, dtype=torch.uint8, device="meta") if layout is None else layout


def _width(form: Normed | Product | Gated) -> int:
    if isinstance(form, Gated):
        return _width(form.update)
    return form.shape[-1] if isinstance(form, Product) else form.source.shape[-1]


def view(trace: Trace, operation: Operation) -> Any:
    """A norm's result may be rearranged on its way to RoPE. Any other must keep its rows, in their order."""
    x = operation.args[0]
    value = trace.values.live.get(id(x))
    if value is None or not _SETTINGS.issuperset(map(type, operation.operands[1:])):
        return NotImplemented
    if isinstance(value.form, Joined):
        return _reordered(trace, operation, value.form)
    if not isinstance(value.form, (Normed, Product, Gated)):
        return NotImplemented

    before = layout_of(trace, x)
    after = operation.function(before, *operation.args[1:], **operation.kwargs) if _fits(before, operation) else None
    if after is None or after.untyped_storage() is not before.untyped_storage() or after.numel() != before.numel():
        return NotImplemented
    keeps_rows = after.is_contiguous() and after.shape[-1] == _width(value.form)
    if not (keeps_rows or (isinstance(value.form, Normed) and value.form.is_weighted_rms)):
        return NotImplemented
    if operation.function is Tensor.view:  # the real tensor may have other strides than a new one
        operation.function = Tensor.reshape
    return trace.values.result_of(operation, value.form, after.shape, x.dtype, None if keeps_rows else after, True)


def _reordered(trace: Trace, operation: Operation, joined: Joined) -> Any:
    """Its heads and tokens may change places."""
    x, *settings = operation.args
    if operation.function not in _REORDERINGS:
        return NotImplemented
    if operation.function(_AXES, *settings, **operation.kwargs).shape != _AXES.transpose(1, 2).shape:
        return NotImplemented
    streams = tuple(Arranged(normed, layout.transpose(1, 2)) for normed, layout in joined.streams)
    shape = torch.Size(x.shape[axis] for axis in (0, 2, 1, 3))
    return trace.values.result_of(operation, Joined(streams, 3 - joined.axis), shape, x.dtype, is_view=True)


def _fits(layout: Tensor, operation: Operation) -> bool:
    return operation.function is not Tensor.view or layout.is_contiguous()


def _target_dtype(operation: Operation) -> torch.dtype | None:
    """None if the operation does more than change the dtype."""
    x, *settings = operation.operands
    dtype = _NAMED_DTYPES.get(operation.function, x.dtype)
    for setting in settings:
        if isinstance(setting, torch.dtype):
            dtype = setting
        elif isinstance(setting, Tensor) and setting.device == x.device:
            dtype = setting.dtype
        elif setting is not False and setting != x.device:
            return None
    return dtype


def cast(trace: Trace, operation: Operation) -> Any:
    """Kernels work in float32 whatever they read. So a norm that is widened and narrowed again is the same norm."""
    x = operation.args[0]
    if (dtype := _target_dtype(operation)) is None:
        return NotImplemented
    if dtype is x.dtype:
        return x

    narrowed = Operation(Tensor.to, (x, dtype), {})
    value = trace.values.live.get(id(x))
    if value is not None and isinstance(value.form, Normed) and dtype in (torch.float32, value.form.source.dtype):
        return trace.values.result_of(narrowed, value.form, x.shape, dtype, value.layout)
    if dtype is torch.float32 and x.dtype in _NARROW and x.ndim > 1 and (source := trace.source(x)) is not None:
        return trace.values.result_of(narrowed, Widened(source), x.shape, dtype)
    return NotImplemented


def dropout(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "p", "training")
    return given["input"] if not (given.get("p", 0.5) and given.get("training", True)) else NotImplemented


_VIEWS = (
    Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze,
    Tensor.__getitem__, *_REORDERINGS,
)  # fmt: skip

PATTERNS = (
    Pattern(view, _VIEWS),
    Pattern(cast, [Tensor.to, Tensor.type_as, *_NAMED_DTYPES], starts=True),
    Pattern(dropout, [functional.dropout]),
)
