"""Copies of heads, and of row vectors. Where no kernel reads past one, it is made in wide words.

Unless both sides are contiguous, torch copies scalar by scalar, at a fraction of the memory's bandwidth.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....layers.one_operation import one_operation
from ..forms import Activated, Copied, Normed, Repeated, address_of
from ..operations import Operation
from ..trace import Pattern, Trace

_WORD = torch.int64


def _has_wide_rows(x: Tensor) -> bool:
    """Whether each is several whole words. With only one, the result's last stride would be open."""
    if x.ndim < 2 or x.requires_grad or x.stride(-1) != 1 or x.shape[-1] * x.element_size() <= _WORD.itemsize:
        return False
    offsets = x.shape[-1], x.storage_offset(), *x.stride()[:-1]
    return not any(nbytes % _WORD.itemsize for nbytes in (address_of(x), *(n * x.element_size() for n in offsets)))


@one_operation
def _copy(x: Tensor, method: str, *settings: int) -> Tensor:
    return getattr(x.view(_WORD), method)(*settings).view(x.dtype)


@one_operation
def _cat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat([part.view(_WORD) for part in parts], axis).view(parts[0].dtype)


def _source(trace: Trace, x: Tensor) -> Tensor | None:
    source = trace.tensor(x)
    return source if source is not None and _has_wide_rows(source) else None


def joined(trace: Trace, parts: list[Tensor], axis: int) -> Any:
    """The result of `cat`, for parts of one dtype."""
    sources = [source for part in parts if (source := _source(trace, part)) is not None]
    if len(sources) < len(parts) or all(source.is_contiguous() for source in sources):
        return NotImplemented
    return _cat(sources, axis)


def contiguous(trace: Trace, operation: Operation) -> Any:
    x, *settings = operation.operands
    if settings:
        return NotImplemented
    # The rows of a placeholder are taken as contiguous, but a real tensor's may not be.
    if isinstance(form := trace.values.form(x), (Normed, Activated)):
        return trace.values.result_of(operation, form, x.shape, x.dtype, is_view=True)
    if (source := _source(trace, x)) is None or source.is_contiguous():
        return NotImplemented
    return trace.values.result_of(Operation(_copy, (source, "contiguous"), {}), Copied(source), x.shape, x.dtype)


def repeat(trace: Trace, operation: Operation) -> Any:
    x, *times = operation.operands
    if not times or set(map(type, times)) != {int} or (source := _source(trace, x)) is None:
        return NotImplemented
    return _copy(source, "repeat", *times) if min(times) > 0 else NotImplemented


def repeat_interleave(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "repeats", "dim")
    if given.keys() != {"input", "repeats", "dim"}:
        return NotImplemented
    x, times, axis = given["input"], given["repeats"], given["dim"]
    if type(times) is not int or times < 1 or axis not in range(x.ndim - 1) or (source := _source(trace, x)) is None:
        return NotImplemented

    copy = Operation(_copy, (source, "repeat_interleave", times, axis), {})
    if (x.ndim, axis) != (3, 1):
        return _copy(*copy.args)
    shape = torch.Size((x.shape[0], x.shape[1] * times, x.shape[2]))
    return trace.values.result_of(copy, Repeated(source, times), shape, x.dtype)


PATTERNS = (
    Pattern(contiguous, [Tensor.contiguous], starts=True),
    Pattern(repeat, [Tensor.repeat], starts=True),
    Pattern(repeat_interleave, [Tensor.repeat_interleave, torch.repeat_interleave], starts=True),
)
