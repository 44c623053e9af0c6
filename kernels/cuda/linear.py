"""The linear layer as launches. This is the hot path: addresses are plain integers, and scratch is one allocation."""

from __future__ import annotations

from functools import cache, lru_cache

import torch
from torch import Tensor

from .. import fusion as unfused
from ..operands import Fusion, Packed, slab_rows
from . import programs
from .driver import tensor_map

_ACTIVATIONS = {None: 0, "gelu_tanh": 1, "swiglu": 2, "rms_norm": 3}
_PLAIN = Fusion()


def _address(tensor: Tensor | None, offset: int = 0) -> int:
    return 0 if tensor is None else tensor.data_ptr() + offset


def _weight_fields(weight: Packed, first: int, n: int, k: int) -> tuple[int, ...]:
    """The struct Weight for n rows from `first`."""
    groups = k // weight.group_size
    scales = weight.group_scales.data_ptr() + (first and first * groups * weight.group_scales.itemsize)
    return weight.codes.data_ptr() + first * (k // 4 * 3), scales, n, k, groups, -(-(1 << 35) // weight.group_size)


@lru_cache(maxsize=4096)
def _prepare_grid(m: int, n: int, k: int) -> tuple[int, int, int]:
    """All blocks, those that take activations, and log2 of the warps that share a row."""
    # A warp holds 2048 columns. With few rows, more warps each take fewer.
    team = min((-(-k // (2048 if m > 256 else 512)) - 1).bit_length(), 3)
    row_blocks = -(-(m << team) // 8)
    return row_blocks - (-n * -(-k // 4096) // 8), row_blocks, team


def prepare(
    x: Tensor, m: int, values: int, scales: int, weight: Packed, fields: tuple[int, ...], decoded: int, fusion: Fusion
) -> None:
    """Quantize the first m rows of x. With an address in `decoded`, decode the rows of `fields` there too."""
    blocks, row_blocks, team = _prepare_grid(m, fields[2] if decoded else 0, fields[3])
    programs.load("prepare", x.get_device(), x.dtype)[""](
        blocks, 1, *fields, decoded, x.data_ptr(), _address(fusion.act_weight), values, scales, m, row_blocks, team,
        weight.rotation, _ACTIVATIONS[fusion.act], weight.group_scales.dtype == torch.float32, fusion.eps,
    )  # fmt: skip


@cache
def _processors(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@lru_cache(maxsize=4096)
def wgmma_tile(m: int, n: int, processors: int) -> tuple[int, int, int]:
    """The tile width, cluster size and block count that finish soonest. A last wave costs as much as a full one."""
    cluster = 2 if m > 128 else 1

    def tiles(width: int) -> int:
        return -(-m // (128 * cluster)) * -(-n // width)

    def cost(width: int) -> int:
        return -(-tiles(width) // (processors // cluster)) * (width + 24)

    width = min((p.constants["TILE_N"] for p in programs.SETS["wgmma"].values() if p.constants["CLUSTER"] == cluster), key=cost)
    return width, cluster, min(tiles(width), processors // cluster) * cluster


def _absorbs_branch(gemm: str, up: Tensor) -> bool:
    return gemm == "wgmma" and up.dtype != torch.float32 and not up.shape[1] % 8  # TMA needs rows of 16 bytes


def linear(gemm: str, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
    """`gemm` names a set of `programs.SETS`."""
    fusion = fusion or _PLAIN
    if fusion.act == "rms_norm" and fusion.act_weight is None:
        x, fusion = unfused.activate(x, fusion), fusion._replace(act=None)
    low, up = None, fusion.up
    if up is not None and fusion.down is not None:
        if fusion.act:  # the branch reads the activated input too
            x, fusion = unfused.activate(x, fusion), fusion._replace(act=None)
        if not _absorbs_branch(gemm, up):
            return unfused.finish(linear(gemm, x, weight, bias, None), x, fusion)
        low = torch.nn.functional.linear(x, fusion.down)

    m, (n, k), device = x.shape[0], weight.shape, x.get_device()
    functions = programs.load(gemm, device, x.dtype)
    step = n if gemm == "fused" else slab_rows(n, k)
    scales_at, decoded_at = m * k, (m * (k + 4) + 1023) & -1024
    scratch = weight.codes.new_empty(decoded_at + (0 if gemm == "fused" else step * k))
    out = x.new_empty((m, n))
    values = scratch.data_ptr()
    scales, decoded = values + scales_at, 0 if gemm == "fused" else values + decoded_at

    for first in range(0, n, step):
        rows, skip = min(step, n - first), first and first * x.itemsize
        fields = _weight_fields(weight, first, rows, k)
        prepare(x, 0 if first else m, values, scales, weight, fields, decoded, fusion)
        output = (
            out.data_ptr() + skip, _address(fusion.residual, skip), _address(fusion.residual_scale, skip),
            _address(bias, skip), scales, weight.row_scales.data_ptr() + 4 * first, m, rows, n, k,
        )  # fmt: skip
        if gemm == "wgmma":
            width, cluster, blocks = wgmma_tile(m, rows, _processors(device))
            a, b = tensor_map(values, m, k, 128), tensor_map(decoded, rows, k, width // cluster)
            low_a, low_b, depth = a, b, 0
            if low is not None and up is not None:
                depth = 2 * up.shape[1]
                low_a = tensor_map(low.data_ptr(), m, depth, 128)
                low_b = tensor_map(up.data_ptr() + first * depth, rows, depth, width // cluster)
            functions[width, cluster](blocks, 1, a, b, low_a, low_b, *output, -(-depth // 128))
        elif gemm == "fused":
            tokens, block_rows = (8, 16) if m <= 8 else (32, 16) if m <= 32 else (80, 32)
            functions[tokens](-(-n // block_rows), -(-m // tokens), *output, *fields, values)
        else:
            ((width, function),) = functions.items()
            function(-(-m // 128) * -(-rows // width), 1, *output, values, decoded)
    return out


def quantize_activations(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    weight = Packed(values, values, scales, 16, rotation)
    prepare(x, len(x), values.data_ptr(), scales.data_ptr(), weight, _weight_fields(weight, 0, 0, x.shape[1]), 0, _PLAIN)
    return values, scales


def decode(weight: Packed) -> Tensor:
    decoded = weight.codes.new_empty(weight.shape)
    prepare(weight.row_scales, 0, 0, 0, weight, _weight_fields(weight, 0, *weight.shape), decoded.data_ptr(), _PLAIN)
    return decoded
