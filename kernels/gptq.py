"""Round weights column by column, and let the columns still to come make up for each error (GPTQ).

Under a block-diagonal Hessian all blocks and all rows take each step together, so a layer costs
256 steps whatever its size, and plain torch keeps a GPU busy.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import codec
from .devices import is_zluda
from .eager.search import ONE, TRIALS, first_trial
from .types import spans

_CELLS = 512  # half-integer cells of -128..128. Levels are integers, so a cell has one nearest level


class Grid(NamedTuple):
    """The INT8 levels that a format can reach, under each e4m3 byte of a group scale."""

    levels: Tensor  # float32 [256 * _CELLS]: the nearest level, as a position among the cells
    codes: Tensor  # uint8 [256 * _CELLS]: its code
    first: Tensor  # int32 [128]: the first byte to try, by a group's peak
    trials: int


def _grid(steps: Tensor, first: Tensor, trials: int, device: torch.device) -> Grid:
    scales = codec.scale_values(torch.arange(256, dtype=torch.uint8)).nan_to_num().abs()
    levels = codec.level(steps, scales[:, None]) * 2 + _CELLS // 2
    centres = (torch.arange(_CELLS, dtype=torch.float32) + 0.5).repeat(256, 1)
    codes = torch.searchsorted((levels[:, 1:] + levels[:, :-1]) / 2, centres)
    tables = (levels.gather(1, codes).flatten(), codes.flatten().to(torch.uint8), first.int())
    return Grid(tables[0].to(device), tables[1].to(device), tables[2].to(device), trials)


@cache
def uniform_grid(bits: int, device: torch.device) -> Grid:
    steps = torch.arange(float(1 << bits)) - codec.zero_code(bits)
    return _grid(steps, first_trial(torch.arange(128.0) + 0.5, bits), TRIALS, device)


@cache
def eight_bit_grid(device: torch.device) -> Grid:
    """A code is its level plus 128."""
    return _grid(torch.arange(-128.0, 128.0), torch.full((128,), ONE), 1, device)


@cache
def codebook_grid(codebook: Sequence[float], device: torch.device) -> Grid:
    """For a rising codebook that spans about -1 to 1."""
    nearest = torch.arange(128.0).clamp(min=8).to(torch.float8_e4m3fn).view(torch.uint8)
    return _grid(torch.tensor(codebook), nearest - 2, TRIALS, device)


class Feedback(NamedTuple):
    shares: Tensor  # [blocks, B, B], lower triangular: how much of column i's error column j takes up, at [j, i]
    costs: Tensor  # [blocks, B]: the squared output error that a unit of rounding error leaves in each column


def feedback(hessian: Tensor) -> Feedback:
    """From positive definite blocks [blocks, B, B]."""
    home = hessian.device
    if not hessian.is_cuda or is_zluda(home):  # these lack the factorisations, or the triangular solver
        hessian = hessian.cpu()
    # Factoring the reversed matrix gives the Cholesky factor of the inverse, without inverting twice.
    root = torch.linalg.cholesky(hessian.flip(1, 2)).flip(1, 2).mT
    diagonal = root.diagonal(dim1=1, dim2=2)
    shares = torch.linalg.solve_triangular(root, torch.diag_embed(diagonal), upper=False)
    return Feedback(shares.contiguous().to(home), diagonal.square().to(home))


def _round_group(values: Tensor, shares: Tensor, costs: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Round [blocks, group, N] under each trial scale. Returns the errors and the byte of the best trial."""
    blocks, size, n = values.shape
    peaks = (values - _CELLS // 2).abs_().amax(dim=1, keepdim=True).div_(2).clamp_(max=127).long()
    tried = grid.first[peaks] + torch.arange(grid.trials, dtype=torch.int32, device=values.device)[:, None]
    tables = (tried * _CELLS).view(blocks, 1, -1)
    errors = values.repeat(1, 1, grid.trials)  # a column holds its value until it is rounded
    for j, column in enumerate(errors.split(1, dim=1)):
        wanted = torch.baddbmm(column, shares[:, j : j + 1, :j], errors[:, :j], alpha=-1) if j else column
        cells = wanted.clamp(0, _CELLS - 1).int().add_(tables)
        torch.sub(wanted, grid.levels.index_select(0, cells.view(-1)).view_as(wanted), out=column)
    best = torch.bmm(costs[:, None], errors.square()).view(blocks, -1, n).min(dim=1, keepdim=True).indices
    chosen = errors.view(blocks, size, -1, n).gather(2, best[:, None].expand(-1, size, -1, -1))
    return chosen[:, :, 0], tried.gather(1, best)


def round_rows(scaled: Tensor, feedback: Feedback, grid: Grid, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round float32 [N, K], which is rotated and divided by its row scales.

    Returns the uint8 codes [N, K], the bytes of the group scales [N, K/group_size] and the levels [N, K].
    """
    n, (blocks, width) = len(scaled), feedback.costs.shape
    values = scaled.t().contiguous().view(blocks, width, n).mul(2).add_(_CELLS // 2)
    codes = torch.empty_like(values, dtype=torch.uint8)
    scales = codes.new_empty(blocks, width // group_size, n)
    for index, group in enumerate(spans(width, group_size)):
        errors, chosen = _round_group(
            values[:, group], feedback.shares[:, group, group], feedback.costs[:, group], grid
        )
        # This leaves the group on its levels, and hands its errors on to the columns after it.
        values[:, group.start :] -= torch.bmm(feedback.shares[:, group.start :, group], errors)
        cells = values[:, group].round_().int().add_(chosen * _CELLS)
        codes[:, group] = grid.codes.index_select(0, cells.view(-1)).view_as(cells)
        scales[:, index] = chosen[:, 0]
    levels = values.sub_(_CELLS // 2).div_(2)
    return codes.view(-1, n).t().contiguous(), scales.view(-1, n).t().contiguous(), levels.view(-1, n).t()
