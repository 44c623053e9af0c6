"""What a stack of LoRAs does to a packed weight, kept apart from it.

The changed weight is `row_scales * weight * column_scales + sum(terms)`. LoRA, LoHa and LoKr add a
term. DoRA and a merge's ratio scale the weight and all the terms before them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.nn import functional

from ... import kernels
from ...kernels import Packed, eager
from ...kernels.types import MAX_INT8_RANK, ROTATIONS
from . import layout, lowrank
from .kronecker import Kronecker
from .lowrank import Term


def block_of(term: Term | Kronecker) -> tuple[slice, slice]:
    rows, columns = term.shape
    return slice(term.row, term.row + rows), slice(term.column, term.column + columns)


class Factors(NamedTuple):
    """A change in the form in which a layer runs it."""

    down: Tensor | None = None
    up: Tensor | None = None
    down_int8: Packed | None = None
    row_scales: Tensor | None = None  # in place of the weight's own
    column_scales: Tensor | None = None  # of the weight's input, but not of the terms'
    kroneckers: tuple[Kronecker, ...] = ()

    @property
    def is_fusable(self) -> bool:
        """Whether `kernels.linear` can run all of it."""
        return self.column_scales is None and not self.kroneckers

    def tensors(self) -> list[Tensor]:
        groups = (self, self.down_int8 or (), *self.kroneckers)
        return [part for group in groups for part in group if isinstance(part, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Factors:
        def each(parts: tuple[object, ...]) -> list[Any]:
            return [change(part) if isinstance(part, Tensor) else part for part in parts]

        return Factors(*each(self))._replace(
            down_int8=self.down_int8 and Packed(*each(self.down_int8)),
            kroneckers=tuple(Kronecker(*each(term)) for term in self.kroneckers),
        )

    def add_terms(self, out: Tensor, x: Tensor) -> Tensor:
        """`out` plus what the terms make of x, in plain torch."""
        if self.down is not None and self.up is not None:
            low = functional.linear(x, self.down.to(x.dtype))
            out = out + functional.linear(low, self.up.to(x.dtype)).to(out.dtype)
        for term in self.kroneckers:
            term.add_product(out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1]))
        return out


class Change:
    """It is built up in the order of the LoRAs, on `device`."""

    def __init__(self, weight: QuantizedTensor, device: torch.device) -> None:
        self.weight, self.device = weight, device
        self.terms: list[Term | Kronecker] = []
        self.scales: list[Tensor | None] = [None, None]  # of rows and of columns

    def ones(self, axis: int) -> Tensor:
        return torch.ones(self.weight.shape[axis], dtype=torch.float32, device=self.device)

    def scale(self, axis: int, start: int, scales: Tensor) -> None:
        """Multiply everything so far, in the rows (axis 0) or columns (axis 1) from `start` on."""
        both = [self.ones(0), self.ones(1)]
        both[axis][start : start + len(scales)] = scales
        before = self.scales[axis]
        self.scales[axis] = both[axis] if before is None else before * both[axis]
        self.terms = [term.scaled(both[0][block_of(term)[0]], both[1][block_of(term)[1]]) for term in self.terms]

    def dense(self) -> Tensor:
        """The changed weight in float32."""
        dense, (rows, columns) = kernels.dequantize(layout.unwrap(self.weight.to(self.device))), self.scales
        if rows is not None:
            dense *= rows[:, None]
        if columns is not None:
            dense *= columns
        for term in self.terms:
            dense[block_of(term)] += term.dense()
        return dense

    def factors(self, dtype: torch.dtype, quantize_down: bool) -> Factors:
        (rows, columns), weight = self.scales, layout.unwrap(self.weight)
        factors = Factors(
            row_scales=None if rows is None else rows * weight.row_scales.to(self.device),
            column_scales=None if columns is None else columns.to(dtype),
            kroneckers=tuple(
                term._replace(outer=term.outer.to(dtype), inner=term.inner.to(dtype))
                for term in self.terms
                if isinstance(term, Kronecker)
            ),
        )
        if not (thin := [term for term in self.terms if isinstance(term, Term) and term.rank]):
            return factors

        up, down, *_ = lowrank.stack(thin, weight.shape, dtype, self.device)
        factors = factors._replace(down=down, up=up)
        if quantize_down and columns is None and len(down) <= MAX_INT8_RANK and weight.rotation in ROTATIONS:
            values, row_scales = eager.quantize_activations(down, weight.rotation)
            factors = factors._replace(down_int8=Packed.of_int8(values, row_scales, weight.rotation))
        return factors
