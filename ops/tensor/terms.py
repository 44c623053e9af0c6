"""The terms that LoRAs add to a weight. Each runs beside the weight, without being written out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import kernels
from ...kernels import Packed

_RANK_STEP = 8  # the kernels read rows of `up` 16 bytes at a time


class Term(NamedTuple):
    """`scale * up @ down`, added to the block of a weight that starts at (row, column)."""

    up: Tensor  # [rows, rank]
    down: Tensor  # [rank, columns]
    scale: float = 1.0
    row: int = 0
    column: int = 0

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    def dense(self) -> Tensor:
        return self.up.float() @ self.down.float() * self.scale

    def scaled(self, rows: Tensor, columns: Tensor) -> Term:
        return self._replace(up=self.up.float() * rows[:, None], down=self.down.float() * columns)

    def cropped(self, rows: slice, columns: slice) -> Term:
        return Term(
            self.up[rows], self.down[:, columns], self.scale, self.row + rows.start, self.column + columns.start
        )


class Kronecker(NamedTuple):
    """`row_scales * kron(outer, inner) * column_scales`, added to the block that starts at (row, column)."""

    outer: Tensor
    inner: Tensor
    row: int = 0
    column: int = 0
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape[0] * self.inner.shape[0], self.outer.shape[1] * self.inner.shape[1]

    def dense(self) -> Tensor:
        change = torch.kron(self.outer.float().contiguous(), self.inner.float().contiguous())
        if self.row_scales is None or self.column_scales is None:
            return change
        return change.mul_(self.row_scales[:, None]).mul_(self.column_scales)

    def scaled(self, rows: Tensor, columns: Tensor) -> Kronecker:
        if self.row_scales is not None and self.column_scales is not None:
            rows, columns = rows * self.row_scales, columns * self.column_scales
        return self._replace(row_scales=rows, column_scales=columns)

    def cropped(self, rows: slice, columns: slice) -> Kronecker:
        """A part of such a product is none itself, so it is written out."""
        part = self.dense()[rows, columns].contiguous()
        return Kronecker(part.new_ones(1, 1), part, self.row + rows.start, self.column + columns.start)

    def add_product(self, out: Tensor, x: Tensor) -> None:
        """Add `x @ change.T` to the matrix `out`. With a factor of f, that is 1/f of a dense layer's work."""
        (rows, columns), inner = self.shape, self.inner.to(x.dtype)
        x, target = x[:, self.column : self.column + columns], out[:, self.row : self.row + rows]
        if self.column_scales is not None:
            x = x * self.column_scales.to(x.dtype)

        mixed = torch.matmul(self.outer.to(x.dtype), x.unflatten(1, (-1, inner.shape[1]))).flatten(0, 1).to(x.dtype)
        if self.row_scales is not None:
            target.addcmul_((mixed @ inner.t()).view_as(target), self.row_scales.to(x.dtype))
        elif target.is_contiguous():
            target.view(-1, len(inner)).addmm_(mixed, inner.t())
        else:
            target.add_((mixed @ inner.t()).view_as(target))


class Rescaled(NamedTuple):
    """Columns of `weight` times `column_scales`, added to the block that starts at (row, column).

    DoRA makes one when it scales the columns of only some rows, such as q of a joined q, k and v, or the reverse.
    """

    weight: Packed  # the block's rows at their full width, with the change's factors in their scales
    column_scales: Tensor
    row: int = 0
    column: int = 0
    weight_only: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.shape[0], len(self.column_scales)

    def dense(self) -> Tensor:
        return kernels.dequantize(self.weight).narrow(1, self.column, self.shape[1]) * self.column_scales

    def scaled(self, rows: Tensor, columns: Tensor) -> Rescaled:
        weight = self.weight._replace(row_scales=self.weight.row_scales * rows)
        return self._replace(weight=weight, column_scales=self.column_scales * columns)

    def cropped(self, rows: slice, columns: slice) -> Rescaled:
        row, column = self.row + rows.start, self.column + columns.start
        return Rescaled(self.weight.rows(rows), self.column_scales[columns], row, column, self.weight_only)

    def add_product(self, out: Tensor, x: Tensor) -> None:
        """Add `x @ change.T` to the matrix `out`."""
        rows, columns = self.shape
        x = x * functional.pad(self.column_scales.to(x.dtype), (self.column, x.shape[1] - self.column - columns))
        if self.weight_only or x.requires_grad:
            product = functional.linear(x, kernels.dequantize(self.weight, x.dtype))
        else:
            product = kernels.linear(x, self.weight)
        out[:, self.row : self.row + rows].add_(product)


def of_matrix(matrix: Tensor) -> Term:
    """Any matrix, at the rank of its shorter side."""
    identity = torch.eye(min(matrix.shape), dtype=matrix.dtype, device=matrix.device)
    return Term(identity, matrix) if len(matrix) == len(identity) else Term(matrix, identity)


def hadamard(a: Term, b: Term) -> Term:
    """The elementwise product of two changes (LoHa). Ranks multiply."""
    up = a.up.float()[:, :, None] * b.up.float()[:, None]
    down = a.down.float()[:, None] * b.down.float()
    return Term(up.flatten(1), down.flatten(0, 1), a.scale * b.scale)


def kronecker(a: Term, b: Term) -> Term:
    """The Kronecker product of two changes (LoKr). Ranks multiply."""
    up, down = (torch.kron(x.float().contiguous(), y.float().contiguous()) for x, y in zip(a[:2], b[:2], strict=True))
    return Term(up, down, a.scale * b.scale)


def padded_rank(terms: Sequence[Term]) -> int:
    return -(-sum(term.rank for term in terms) // _RANK_STEP) * _RANK_STEP


def stack(terms: Sequence[Term], shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Term:
    """The sum of `terms` for a weight of `shape`, as one term."""
    rank, start = padded_rank(terms), 0
    up = torch.zeros(shape[0], rank, dtype=dtype, device=device)
    down = torch.zeros(rank, shape[1], dtype=dtype, device=device)
    for term in terms:
        (rows, columns), own = term.shape, slice(start, start + term.rank)
        up[term.row : term.row + rows, own] = term.up.float() * term.scale
        down[own, term.column : term.column + columns] = term.down
        start = own.stop
    return Term(up, down)
