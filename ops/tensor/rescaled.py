"""A change of a block of a weight by a multiple of itself, which the weight's own scales cannot express.

DoRA makes one when it scales the columns of only some rows, such as q of a joined q, k and v, or the other way round.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from ... import kernels
from ...kernels import Packed


class Rescaled(NamedTuple):
    """Columns of `weight` times `column_scales`, added to the block that starts at (row, column)."""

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
