"""Which build of a kernel a shape gets, and its grid. Blocks run in waves, and a last wave costs a full one."""

from __future__ import annotations

from functools import cache, lru_cache

import torch

from .programs import SETS


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


@cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@lru_cache(maxsize=4096)
def prepare(m: int, n: int, k: int) -> tuple[int, int, int]:
    """All blocks, those that take activations, and log2 of the warps that share a row."""
    # A warp holds 2048 columns. With few rows, more warps each take fewer.
    team = min((_ceil(k, 2048 if m > 256 else 512) - 1).bit_length(), 3)
    row_blocks = _ceil(m << team, 8)
    return row_blocks + _ceil(n * _ceil(k, 4096), 8), row_blocks, team


@lru_cache(maxsize=4096)
def wgmma(m: int, n: int, device: int) -> tuple[int, int, int]:
    """The tile width, the cluster size and the number of blocks."""
    cluster = 2 if m > 128 else 1
    clusters = _processors(device) // cluster
    tiles = {width: _ceil(m, 128 * cluster) * _ceil(n, width) for width, size in SETS["wgmma"] if size == cluster}
    # Measured on an H100: a tile takes as long as if it were 24 columns wider.
    width = min(tiles, key=lambda width: _ceil(tiles[width], clusters) * (width + 24))
    return width, cluster, min(tiles[width], clusters) * cluster


@lru_cache(maxsize=4096)
def fused_wgmma(m: int, n: int, device: int) -> tuple[int, int, int]:
    """The tokens in a block, and the grid."""
    across = 2 * _ceil(n, 256)

    def cost(tokens: int) -> int:
        return _ceil(across * _ceil(m, tokens), _processors(device)) * (tokens + 160)

    tokens = min(SETS["fused-wgmma"], key=cost)
    return tokens, across, _ceil(m, tokens)


@lru_cache(maxsize=4096)
def fused(m: int, n: int) -> tuple[int, int, int]:
    """The tokens in a block, and the grid."""
    builds = SETS["fused"]
    tokens = next((tokens for tokens in builds if m <= tokens), max(builds))
    return tokens, _ceil(n, 16 * builds[tokens].constants["ROW_TILES"]), _ceil(m, tokens)
