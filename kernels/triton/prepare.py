"""Make both INT8 operands of the GEMM in one launch: quantize the activations and decode the weight."""

from __future__ import annotations

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..types import Packed, ceil_div

_MAX_BLOCKS = 64  # blocks of 256 columns held in registers; a longer row is read twice


@triton.jit
def round_even(x: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2^23 leaves the rounded integer in the low bits, with no conversion instruction.
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def e4m3_value(byte: tl.tensor) -> tl.tensor:
    # Triton has no e4m3 type below sm_89. The same bits in an FP16 are worth 1/256 as much.
    bits = byte.to(tl.int32)
    half = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16)
    return half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _rotated(
    row: tl.tensor, start: tl.tensor, k: tl.tensor, ACT: tl.constexpr, ROTATION: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """BLOCKS * 256 columns, activated and rotated but not normalised, as [block, low index, high index]."""
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    low = tl.where(((i ^ j) & 3) == 3, -1.0, 1.0)
    h16 = tl.where(((i ^ j) >> 2) == 3, -low, low)
    # H256 is H16 x H16, and four H64 side by side are (I4 x H4) x H16.
    outer = h16 if ROTATION == 256 else tl.where(((i ^ j) >> 2) == 0, low, 0.0)
    columns = start + tl.arange(0, BLOCKS * 16)[:, None] * 16 + j
    x = tl.load(row + columns, mask=columns < k, other=0.0)
    if ACT == "gelu_tanh":  # its gate is a sigmoid: (1 + tanh(u)) / 2 = sigmoid(2u)
        wide = x.to(tl.float32)
        x = (wide * tl.sigmoid(wide * (1.5957691 + 0.07135482 * wide * wide))).to(x.dtype)
    if ACT == "swiglu":
        wide = x.to(tl.float32)
        x = (wide * tl.sigmoid(wide) * tl.load(row + k + columns, mask=columns < k, other=0.0)).to(x.dtype)
    y = tl.permute(tl.reshape(tl.dot(x, h16.to(x.dtype)), (BLOCKS, 16, 16)), (0, 2, 1))
    return tl.reshape(tl.dot(tl.reshape(y, (BLOCKS * 16, 16)), outer), (BLOCKS, 16, 16))


@triton.jit
def _store_int8(row: tl.tensor, start: tl.tensor, k: tl.tensor, z: tl.tensor, BLOCKS: tl.constexpr) -> None:
    columns = start + tl.arange(0, BLOCKS * 256)
    values = tl.reshape(tl.permute(round_even(z).to(tl.int8), (0, 2, 1)), (BLOCKS * 256,))
    tl.store(row + columns, values, mask=columns < k)


@triton.jit
def _quantize_row(
    x: tl.tensor, values: tl.tensor, scale: tl.tensor, k: tl.tensor,
    ACT: tl.constexpr, ROTATION: tl.constexpr, BLOCKS: tl.constexpr, LONG: tl.constexpr,
) -> None:  # fmt: skip
    z = _rotated(x, 0, k, ACT, ROTATION, BLOCKS)
    magnitude = tl.abs(z).to(tl.int32, bitcast=True)  # as integers, so that a NaN wins the maximum
    if LONG:
        for start in range(BLOCKS * 256, k, BLOCKS * 256):
            rest = tl.abs(_rotated(x, start, k, ACT, ROTATION, BLOCKS))
            magnitude = tl.maximum(magnitude, rest.to(tl.int32, bitcast=True))
    peak = tl.max(magnitude).to(tl.float32, bitcast=True)
    peak = tl.where(peak < 1e-27, 1e-27, peak)
    tl.store(scale, peak / (127.0 * (16.0 if ROTATION == 256 else 8.0)))
    _store_int8(values, 0, k, z * (127.0 / peak), BLOCKS)
    if LONG:
        for start in range(BLOCKS * 256, k, BLOCKS * 256):
            _store_int8(values, start, k, _rotated(x, start, k, ACT, ROTATION, BLOCKS) * (127.0 / peak), BLOCKS)


@triton.jit
def _decode_word(
    lows: tl.tensor, tops: tl.tensor, scale: tl.tensor, codebook: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Four columns, from the first four fields of each plane, as one word of INT8."""
    LOW: tl.constexpr = 2 if BITS == 3 else 4
    TOP: tl.constexpr = BITS - LOW
    word = tl.zeros_like(lows)
    for column in tl.static_range(4):
        code = (lows >> (LOW * column)) & ((1 << LOW) - 1)
        if TOP > 0:
            code |= ((tops >> (TOP * column)) & ((1 << TOP) - 1)) << LOW
        if codebook is not None:
            step = tl.load(codebook + code)
        else:  # the code less half its range, by way of 2^23
            step = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + (1 << (BITS - 1)))
        word |= (round_even(tl.minimum(tl.maximum(step * scale, -127.0), 127.0)) & 255) << (8 * column)
    return word


@triton.jit
def _load_plane(start: tl.tensor, unit: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The 16 fields of each unit. K is a multiple of 64, so every plane of every row is aligned to 8 bytes."""
    if WIDTH == 4:
        fields = tl.load(start.to(tl.pointer_type(tl.int64)) + unit, mask=inside)
    elif WIDTH == 2:
        fields = tl.load(start.to(tl.pointer_type(tl.int32)) + unit, mask=inside)
    else:
        fields = tl.load(start.to(tl.pointer_type(tl.int16)) + unit, mask=inside).to(tl.int32)
    return fields


@triton.jit
def _decode_units(
    codes: tl.tensor, group_scales: tl.tensor, codebook: tl.tensor, decoded: tl.tensor, first: tl.tensor,
    n: tl.tensor, k: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    """A unit is 16 columns: one load from each plane, of 2 bytes for each of its bits, and one 16-byte store."""
    LOW: tl.constexpr = 2 if BITS == 3 else 4
    TOP: tl.constexpr = BITS - LOW
    index = first + tl.arange(0, UNITS)
    row, unit = index // (k // 16), index % (k // 16)
    inside = row < n
    start = codes + row.to(tl.int64) * (k // 8 * BITS)
    lows = _load_plane(start, unit, inside, LOW)
    tops = _load_plane(start + k // (8 // LOW), unit, inside, TOP) if TOP > 0 else unit
    scale = tl.load(group_scales + index // (GROUP // 16), mask=inside)
    if group_scales.dtype.element_ty == tl.uint8:
        scale = e4m3_value(scale)
    word = tl.arange(0, 4)[None, :]
    low_bits = (lows[:, None] >> (4 * LOW * word)).to(tl.int32)
    words = _decode_word(low_bits, tops[:, None] >> (4 * TOP * word), scale[:, None], codebook, BITS)
    target = decoded.to(tl.pointer_type(tl.int32)) + index.to(tl.int64)[:, None] * 4 + word
    tl.store(target, words, mask=inside[:, None])


@triton.jit(do_not_specialize=["m", "n"])
def prepare_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, codes: tl.tensor, group_scales: tl.tensor, decoded: tl.tensor,
    codebook: tl.tensor, m: tl.int32, n: tl.int32, k: tl.int32, ACT: tl.constexpr, BITS: tl.constexpr,
    ROTATION: tl.constexpr, BLOCKS: tl.constexpr, LONG: tl.constexpr, GROUP: tl.constexpr, UNITS: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(ROTATION == 64 or ROTATION == 256, "a rotation is two products of 16 x 16")
    tl.static_assert((BITS >= 3 and BITS <= 6) or BITS == 8, "the widths that it decodes or passes by")
    tl.static_assert(GROUP % 16 == 0, "a unit of 16 columns has one scale")
    tl.static_assert(BLOCKS & (BLOCKS - 1) == 0 and UNITS & (UNITS - 1) == 0, "blocks are powers of 2")
    program = tl.program_id(0)
    if program < m:
        offset = program.to(tl.int64) * k
        row = x + offset * (2 if ACT == "swiglu" else 1)
        _quantize_row(row, values + offset, scales + program, k, ACT, ROTATION, BLOCKS, LONG)
    elif BITS != 8:
        _decode_units(codes, group_scales, codebook, decoded, (program - m) * UNITS, n, k, BITS, GROUP, UNITS)


@cache
def settings(k: int, rotation: int, group_size: int, bits: int = 6, act: str | None = None) -> dict[str, int | str]:
    blocks = min(triton.next_power_of_2(triton.cdiv(k, 256)), _MAX_BLOCKS)
    warps = max(blocks // 16, 2)  # few warps with many registers each measured fastest
    return {
        "ROTATION": rotation, "BLOCKS": blocks, "LONG": k > blocks * 256, "GROUP": group_size, "UNITS": warps * 128,
        "BITS": bits, "ACT": act or "", "num_warps": warps, "num_stages": 1,
        "enable_fp_fusion": False,  # a fused multiply-add would round float32 group scales differently
    }  # fmt: skip


def prepare(x: Tensor, values: Tensor, scales: Tensor, weight: Packed, decoded: Tensor, act: str | None = None) -> None:
    """Fill `values` and `scales` from x, which may have no rows, and `decoded` from a weight of 3 to 6 bits."""
    m, (n, k) = len(x), weight.shape
    options = settings(k, weight.rotation, weight.group_size, weight.bits, act)
    grid = (m + (0 if weight.bits == 8 else ceil_div(n * k // 16, int(options["UNITS"]))),)
    prepare_kernel[grid](x, values, scales, *weight[:2], decoded, weight.codebook, m, n, k, **options)


def decode(weight: Packed) -> Tensor:
    decoded = weight.codes.new_empty(weight.shape)
    prepare(weight.row_scales.new_empty(0, weight.shape[1]), decoded, weight.row_scales, weight, decoded)
    return decoded
