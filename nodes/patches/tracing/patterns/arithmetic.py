"""Products, sums and joins. Each asks the other patterns what it is a part of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..forms import Activated, Form, Gated, Normed, OnePlus, Sigmoid
from ..operations import Operation
from ..trace import Pattern, Trace
from . import activations, copies, norms, residuals, rope


def _both_ways(first: Tensor, second: Tensor) -> list[tuple[Tensor, Tensor]]:
    return [(first, second), (second, first)]


def _result(trace: Trace, operation: Operation, form: Form, like: Tensor) -> Any:
    """It has the shape of `like`. A write in place can be put off only where nothing else would see it."""
    tensors = [operand for operand in operation.args if isinstance(operand, Tensor)]
    dtype = like.dtype
    if operation.writes:
        target = operation.args[0]
        if target.shape != like.shape or trace.values.form(target) is None or not trace.values.is_unshared(target):
            return NotImplemented
        dtype = target.dtype
    else:
        for tensor in tensors:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return trace.values.result_of(operation, form, like.shape, dtype)


def _product_form(trace: Trace, operation: Operation, x: Tensor, factor: Tensor) -> Form | None:
    form = trace.values.form(x)
    if isinstance(form, Activated):
        return activations.gating(trace, form, x, factor)
    if isinstance(form, Sigmoid):
        return activations.sigmoid_gating(trace, form, factor)
    if isinstance(form, Normed) and (scaled := norms.scaled(trace, operation, form, x, factor)):
        return scaled
    if normed := norms.times_inverse_root(trace, x, factor):
        return normed
    if isinstance(trace.values.form(factor), (Activated, Normed)):  # the other way round it may match
        return None
    return residuals.gated(trace, operation, x, factor)


def multiply(trace: Trace, operation: Operation) -> Any:
    if operation.kwargs or not all(isinstance(t, Tensor) for t in operation.args):
        return NotImplemented
    for x, factor in _both_ways(*operation.args):
        if x.numel() >= factor.numel() and (form := _product_form(trace, operation, x, factor)):
            return _result(trace, operation, form, x)
    return NotImplemented


def add(trace: Trace, operation: Operation) -> Any:
    if len(operation.args) != 2 or operation.kwargs.keys() - {"out"} or not isinstance(operation.args[0], Tensor):
        return NotImplemented
    first, second = operation.args
    if not isinstance(second, Tensor):
        form = None if operation.kwargs or operation.writes else norms.plus_number(trace, first, second)
        return NotImplemented if form is None else _result(trace, operation, form, first)

    for x, other in _both_ways(second, first):
        form = trace.values.form(x)
        if x.shape == other.shape:
            if isinstance(form, Gated):
                return residuals.added(trace, operation, form.update, form.gate, x, other)
            if update := residuals.as_update(trace, x):
                return residuals.added(trace, operation, update, None, x, other)
        if isinstance(form, Normed) and not operation.kwargs and x.numel() >= other.numel():
            shifted = norms.shifted(trace, operation, form, x, other)
            return NotImplemented if shifted is None else _result(trace, operation, shifted, x)
    return NotImplemented


def multiply_and_add(trace: Trace, operation: Operation) -> Any:
    if len(operation.args) != 3 or operation.kwargs.keys() - {"out"}:
        return NotImplemented
    addend, *factors = operation.args
    for x, factor in _both_ways(*factors):
        form = trace.values.form(x)
        if isinstance(form, Normed) and isinstance(trace.values.form(factor), OnePlus):
            if operation.kwargs or operation.writes:
                return NotImplemented
            scaled = norms.scaled(trace, operation, form, x, factor)
            shifted = scaled and norms.shifted(trace, operation, scaled, x, addend)
            return NotImplemented if shifted is None else _result(trace, operation, shifted, x)
        if isinstance(form, Normed) and x is addend and not operation.kwargs:
            scaled = norms.scaled_by(trace, operation, form, x, factor)
            return NotImplemented if scaled is None else _result(trace, operation, scaled, x)
        if x.shape == addend.shape and (gated := residuals.gated(trace, operation, x, factor)):
            return residuals.added(trace, operation, gated.update, gated.gate, x, addend)
    return NotImplemented


def join(trace: Trace, operation: Operation) -> Any:
    given = operation.named("tensors", "dim")
    if given.keys() != {"tensors", "dim"}:
        return NotImplemented
    parts = list(given["tensors"])
    first = parts[0]
    axis = given["dim"] % max(first.ndim, 1)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim, part.dtype, part.device) for part in parts}) > 1:
        return NotImplemented

    is_last = axis == first.ndim - 1
    form = activations.after_prefix(trace, parts) if is_last else rope.joined_streams(trace, parts, axis)
    if form is None:
        return copies.joined(trace, parts, given["dim"])
    shape = torch.Size((*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]))
    return trace.values.result_of(operation, form, shape, first.dtype)


PATTERNS = (
    Pattern(multiply, [Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__, torch.mul]),
    Pattern(add, [Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__, torch.add], starts=True),
    Pattern(multiply_and_add, [Tensor.addcmul, Tensor.addcmul_, torch.addcmul]),
    Pattern(join, [torch.cat, torch.concat], starts=True),
)
