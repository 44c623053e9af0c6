"""Which build of a kernel a shape gets, and its grid. Blocks run in waves, and a last wave costs a full one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..types import BITS, ceil_div
from .programs import GEMV, PREPARE, SETS, WGMMA_BITS

_PREPARE_WARPS = 8  # in a block, unless one row needs more


class Grid(NamedTuple):
    build: object  # its key in the set
    blocks: tuple[int, int]
    box_rows: int = 0  # of the operand that a cluster shares, in one block's copy


def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


class PrepareGrid(NamedTuple):
    team_warps: int  # that share a row
    teams: int  # in a block
    row_blocks: int
    weight_blocks: list[int]


def prepare(m: int, k: int, weight_rows: Sequence[int]) -> PrepareGrid:
    team_warps = min(ceil_div(k, PREPARE["SPAN"]), PREPARE["MAX_WARPS"]) if m else 1
    teams = max(_PREPARE_WARPS // team_warps, 1)
    row_warps = ceil_div(k, 32 * 16 * PREPARE["UNITS"])  # of a weight
    weight_blocks = [ceil_div(n * row_warps, teams * team_warps) for n in weight_rows]
    return PrepareGrid(team_warps, teams, ceil_div(m, teams), weight_blocks)


def row_share(blocks: int, row_blocks: int) -> int:
    """Of 2^31. Rows mix with the first half of the weight's blocks only: they take longer, so must not come last."""
    return ceil_div(row_blocks << 31, max((blocks + row_blocks) // 2, 1))


def gemv_rows(sizes: Sequence[int], device: int) -> int:
    """The rows of a block, such that weights of these sizes take whole waves."""
    n, processors = sum(sizes), _processors(device) - len(sizes) + 1  # each weight's last block may be short
    return ceil_div(n, processors * ceil_div(n, processors * GEMV["MAX_ROWS"]))


def _wgmma(m: int, n: int, device: int) -> Grid:
    cluster = 2 if m > 128 else 1
    clusters = _processors(device) // cluster
    tiles = {width: ceil_div(m, 128 * cluster) * ceil_div(n, width) for width, size in SETS["wgmma"] if size == cluster}
    # Measured on an H100: a tile takes as long as if it were 24 columns wider.
    width = min(tiles, key=lambda width: ceil_div(tiles[width], clusters) * (width + 24))
    return Grid((width, cluster), (min(tiles[width], clusters) * cluster, 1), width // cluster)


def _dequant_wgmma(name: str, m: int, n: int, device: int) -> Grid:
    across = 2 * ceil_div(n, 256)

    def cost(tokens: int) -> int:  # decoding a block's rows is worth about 160 tokens
        return ceil_div(across * ceil_div(m, tokens), _processors(device)) * (tokens + 160)

    tokens = min(SETS[name], key=cost)
    return Grid(tokens, (across, ceil_div(m, tokens)), tokens // 2)


def _dequant(name: str, m: int, n: int, device: int) -> Grid:
    builds = SETS[name]
    tokens = next((tokens for tokens in builds if m <= tokens), max(builds))
    return Grid(tokens, (ceil_div(n, 16 * builds[tokens].constants["ROW_TILES"]), ceil_div(m, tokens)))


def _mma(width: int, m: int, n: int, device: int) -> Grid:
    return Grid(width, (ceil_div(m, 128) * ceil_div(n, width), 1))


GRIDS: dict[str, Callable[[int, int, int], Grid]] = {
    "wgmma": _wgmma,
    **{name: partial(_dequant_wgmma, name) for name in (f"dequant-wgmma{bits}" for bits in WGMMA_BITS)},
    **{name: partial(_dequant, name) for name in ("lora-down", *(f"dequant{bits}" for bits in BITS))},
    "mma": partial(_mma, 128),
    "mma-wide": partial(_mma, 256),
}
