"""Changes of a weight as products of two thin matrices, and many of them as one branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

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
