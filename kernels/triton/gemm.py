"""The INT8 GEMM with both scales and the bias in its epilogue: a TMA kernel for Hopper and a portable one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import ceil_div

Gemm = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor], None]

# The portable tiles fit the 99 KiB of shared memory that sm_86, sm_89 and sm_120 allow a block.
TILES = {
    "tma": {"BM": 128, "BN": 256, "BK": 128, "num_warps": 8, "num_stages": 3},
    "tiled": {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 4},
    "narrow": {"BM": 32, "BN": 64, "BK": 256, "num_warps": 4, "num_stages": 3},
}


@triton.jit
def _tile_origin(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Walk down bands of 16 tiles, so that tiles in flight share their operands in L2.
    per_band = 16 * tl.cdiv(n, BN)
    top = tile // per_band * 16
    height = tl.minimum(tl.cdiv(m, BM) - top, 16)
    return (top + tile % per_band % height) * BM, tile % per_band // height * BN


@triton.jit
def _scaled(
    total: tl.tensor, rows: tl.tensor, columns: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor,
    bias: tl.tensor, has_bias: tl.tensor, m: tl.tensor, n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    a_scale = tl.load(a_scales + rows, mask=rows < m, other=0.0)
    b_scale = tl.load(b_scales + columns, mask=columns < n, other=0.0)
    shift = tl.load(bias + columns, mask=(columns < n) & (has_bias != 0), other=0.0).to(tl.float32)
    return (total.to(tl.float32) * a_scale[:, None] * b_scale[None, :] + shift[None, :]).to(bias.dtype.element_ty)


@triton.jit(do_not_specialize=["m", "has_bias"])
def portable_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor, bias: tl.tensor,
    has_bias: tl.int32, m: tl.int32, n: tl.int32, k: tl.int32, out_stride: tl.int32,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(BM % 16 == 0 and BN % 16 == 0, "a tile is made of whole INT8 products")
    tl.static_assert(BK % 64 == 0, "K is a multiple of 64, so only a deeper step needs a mask")
    top, left = _tile_origin(tl.program_id(0), m, n, BM, BN)
    rows, columns, depth = top + tl.arange(0, BM), left + tl.arange(0, BN), tl.arange(0, BK)
    # Rows past the edge read the last row again and are never stored.
    a_tile = a + tl.minimum(rows, m - 1).to(tl.int64)[:, None] * k + depth[None, :]
    b_tile = b + tl.minimum(columns, n - 1).to(tl.int64)[None, :] * k + depth[:, None]
    total = tl.zeros((BM, BN), tl.int32)
    for start in range(0, k, BK):
        if BK == 64:  # K is a multiple of the rotation
            a_part, b_part = tl.load(a_tile), tl.load(b_tile)
        else:
            a_part = tl.load(a_tile, mask=depth[None, :] < k - start, other=0)
            b_part = tl.load(b_tile, mask=depth[:, None] < k - start, other=0)
        total = tl.dot(a_part, b_part, total, out_dtype=tl.int32)
        a_tile += BK
        b_tile += BK
    result = _scaled(total, rows, columns, a_scales, b_scales, bias, has_bias, m, n)
    target = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    tl.store(target, result, mask=(rows < m)[:, None] & (columns < n)[None, :])


@triton.jit(do_not_specialize=["m", "has_bias"])
def tma_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, a_scales: tl.tensor, b_scales: tl.tensor, bias: tl.tensor,
    has_bias: tl.int32, m: tl.int32, n: tl.int32, k: tl.int32,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(BM % 64 == 0 and BN % 16 == 0 and BK % 32 == 0, "a tile is made of whole wgmma products")
    tl.static_assert(BM <= 256 and BN <= 256 and BK <= 256, "no side of a TMA box is longer than 256")
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, BM) * tl.cdiv(n, BN), tl.num_programs(0), flatten=True):
        top, left = _tile_origin(tile, m, n, BM, BN)
        total = tl.zeros((BM, BN), tl.int32)
        for start in range(0, k, BK):
            total = tl.dot(a.load([top, start]), b.load([left, start]).T, total, out_dtype=tl.int32)
        rows, columns = top + tl.arange(0, BM), left + tl.arange(0, BN)
        out.store([top, left], _scaled(total, rows, columns, a_scales, b_scales, bias, has_bias, m, n))


def _tile_count(m: int, n: int, tile: dict[str, int]) -> int:
    return ceil_div(m, tile["BM"]) * ceil_div(n, tile["BN"])


def _portable(
    tile: dict[str, int], a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    (m, k), n = a.shape, b.shape[0]
    grid = (_tile_count(m, n, tile),)
    shift = out if bias is None else bias
    portable_kernel[grid](a, b, out, a_scales, b_scales, shift, int(bias is not None), m, n, k, out.stride(0), **tile)


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def tma_tile(dtype: torch.dtype) -> dict[str, int]:
    # A float32 output tile of full width does not fit shared memory beside the pipeline.
    return TILES["tma"] | {"BN": 128} if dtype == torch.float32 else TILES["tma"]


def _tma(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
    from triton.tools.tensor_descriptor import TensorDescriptor  # older Tritons run the portable kernel only

    if out.stride(0) % 8 or out.data_ptr() % 16:  # TMA addresses rows in steps of 16 bytes
        _portable(TILES["tiled"], a, a_scales, b, b_scales, bias, out)
        return
    (m, k), n = a.shape, b.shape[0]
    tile = tma_tile(out.dtype)
    bm, bn, bk = tile["BM"], tile["BN"], tile["BK"]
    grid = (min(_tile_count(m, n, tile), _processors(a.device)),)
    maps = [TensorDescriptor.from_tensor(t, box) for t, box in ((a, [bm, bk]), (b, [bn, bk]), (out, [bm, bn]))]
    tma_kernel[grid](*maps, a_scales, b_scales, out if bias is None else bias, int(bias is not None), m, n, k, **tile)


GEMMS: dict[str, Gemm] = {
    "tma": _tma,
    "tiled": partial(_portable, TILES["tiled"]),
    "narrow": partial(_portable, TILES["narrow"]),
}
