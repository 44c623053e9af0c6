"""A change of a weight as a Kronecker product (LoKr), which is applied without being written out."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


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
