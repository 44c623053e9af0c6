"""SiLU and GELU, their gated forms, a sigmoid gate, and an activation that is joined to attention's output."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .....kernels.types import GATES
from ..forms import Activated, Product, Sigmoid
from ..launches import side_by_side
from ..operations import Operation
from ..trace import Pattern, Trace


def _activation(trace: Trace, operation: Operation, act: str) -> Any:
    x = operation.named("input")["input"]
    if (source := trace.source(x)) is None:
        return NotImplemented
    if operation.writes and not (isinstance(source, Product) and trace.values.is_unshared(x)):
        return NotImplemented
    return trace.values.result_of(operation, Activated(act, (source,)), x.shape, x.dtype)


def silu(trace: Trace, operation: Operation) -> Any:
    return _activation(trace, operation, "silu")


def gelu(trace: Trace, operation: Operation) -> Any:
    return _activation(trace, operation, "gelu_tanh" if operation.kwargs.get("approximate") == "tanh" else "gelu")


def sigmoid(trace: Trace, operation: Operation) -> Any:
    x, *others = operation.operands
    if others or (source := trace.tensor(x)) is None:
        return NotImplemented
    return trace.values.result_of(operation, Sigmoid(source), x.shape, x.dtype)


def sigmoid_gating(trace: Trace, gate: Sigmoid, factor: Tensor) -> Activated | None:
    """The form of the gate times a factor, such as attention's output."""
    is_alike = all(getattr(factor, name) == getattr(gate.source, name) for name in ("shape", "dtype", "device"))
    source = trace.tensor(factor) if is_alike else None
    return None if source is None else Activated("sigmoid_gate", (source,), gate=gate.source)


def gating(trace: Trace, gate: Activated, x: Tensor, factor: Tensor) -> Activated | None:
    """The form of `x * factor`, where the two halves cost nothing to put side by side."""
    if gate.act not in ("silu", "gelu") or (x.shape, x.dtype) != (factor.shape, factor.dtype):
        return None
    if (other := trace.source(factor)) is None:
        return None
    act, (first, second) = (
        ("swiglu", (*gate.sources, other)) if gate.act == "silu" else ("geglu", (other, *gate.sources))
    )
    if isinstance(first, Product) and isinstance(second, Product):
        fits = first.input is second.input and first.shape == second.shape
    else:
        fits = isinstance(first, Tensor) and isinstance(second, Tensor) and side_by_side(first, second) is not None
    return Activated(act, (first, second)) if fits else None


def after_prefix(trace: Trace, parts: list[Tensor]) -> Activated | None:
    """The form of two parts that are joined along their columns."""
    form = trace.values.form(parts[-1])
    if len(parts) != 2 or not isinstance(form, Activated) or form.act not in GATES or form.prefix is not None:
        return None
    prefix = trace.tensor(parts[0])
    return None if prefix is None or prefix.shape[-1] % 16 else replace(form, prefix=prefix)


PATTERNS = (
    Pattern(silu, [functional.silu], starts=True),
    Pattern(gelu, [functional.gelu], starts=True),
    Pattern(sigmoid, [Tensor.sigmoid, torch.sigmoid], starts=True),
)
