"""The linear layer as launches. This is the hot path: addresses are plain integers, and scratch is one allocation."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import fusion as unfused
from ..operands import Fusion, Packed, slab_rows
from . import programs, tiles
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


def _prepare(
    x: Tensor, m: int, values: int, scales: int, weight: Packed, fields: tuple[int, ...], decoded: int,
    fusion: Fusion = _PLAIN, interleave: bool = False,
) -> None:  # fmt: skip
    """Quantize the first m rows of x. With an address in `decoded`, decode the rows of `fields` there too."""
    blocks, row_blocks, team = tiles.prepare(m, fields[2] if decoded else 0, fields[3])
    programs.load("prepare", x.get_device(), x.dtype)[""](
        blocks, 1, *fields, decoded, x.data_ptr(), _address(fusion.act_weight), values, scales, m, row_blocks, team,
        weight.rotation, _ACTIVATIONS[fusion.act], weight.group_scales.dtype == torch.float32, interleave, fusion.eps,
    )  # fmt: skip


def _output_fields(
    out: Tensor, scales: int, weight: Packed, bias: Tensor | None, fusion: Fusion, first: int, rows: int, k: int
) -> tuple[int, ...]:
    """The struct Output for the columns that `rows` weight rows from `first` make."""
    (m, n), skip = out.shape, first and first * out.itemsize
    return (
        out.data_ptr() + skip, _address(fusion.residual, skip), _address(fusion.residual_scale, skip),
        _address(bias, skip), scales, weight.row_scales.data_ptr() + 4 * first, m, rows, n, k,
    )  # fmt: skip


def _one_pass(gemm: str, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion) -> Tensor:
    """The kernel decodes the weight in registers."""
    m, (n, k), device = x.shape[0], weight.shape, x.get_device()
    functions, hopper = programs.load(gemm, device, x.dtype), gemm == "fused-wgmma"
    scratch, out = weight.codes.new_empty(m * (k + 4)), x.new_empty((m, n))
    values, fields = scratch.data_ptr(), _weight_fields(weight, 0, n, k)
    _prepare(x, m, values, values + m * k, weight, fields, 0, fusion, hopper)
    output = _output_fields(out, values + m * k, weight, bias, fusion, 0, n, k)
    if hopper:
        tokens, across, down = tiles.fused_wgmma(m, n, device)
        codes, scales, width = fields[0], fields[1], k // 4 * 3
        functions[tokens](
            across, down, tensor_map(values, m, k, tokens // 2), tensor_map(codes, n, width, 128),
            tensor_map(codes, n, width, 128, 64), tensor_map(scales, n, k // weight.group_size, 128, 16),
            *output, weight.group_size.bit_length() - 5,
        )  # fmt: skip
    else:
        tokens, across, down = tiles.fused(m, n)
        functions[tokens](across, down, *output, *fields, values)
    return out


def _two_passes(gemm: str, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion) -> Tensor:
    """The weight is decoded to scratch, a slab at a time."""
    m, (n, k), device = x.shape[0], weight.shape, x.get_device()
    functions, step = programs.load(gemm, device, x.dtype), slab_rows(n, k)
    low = None if fusion.down is None else torch.nn.functional.linear(x, fusion.down)
    decoded_at = m * (k + 4) + 1023 & -1024
    scratch, out = weight.codes.new_empty(decoded_at + step * k), x.new_empty((m, n))
    values = scratch.data_ptr()
    scales, decoded = values + m * k, values + decoded_at
    for first in range(0, n, step):
        rows = min(step, n - first)
        _prepare(x, 0 if first else m, values, scales, weight, _weight_fields(weight, first, rows, k), decoded, fusion)
        output = _output_fields(out, scales, weight, bias, fusion, first, rows, k)
        if gemm != "wgmma":
            ((width, function),) = functions.items()
            function(-(-m // 128) * -(-rows // width), 1, *output, values, decoded)
            continue
        width, cluster, blocks = tiles.wgmma(m, rows, device)
        a, b = tensor_map(values, m, k, 128), tensor_map(decoded, rows, k, width // cluster)
        low_a, low_b, depth = a, b, 0
        if low is not None:
            depth = 2 * low.shape[1]
            low_a = tensor_map(low.data_ptr(), m, depth, 128)
            low_b = tensor_map(_address(fusion.up, first * depth), rows, depth, width // cluster)
        functions[width, cluster](blocks, 1, a, b, low_a, low_b, *output, -(-depth // 128))
    return out


def linear(gemm: str, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
    """`gemm` names a set of `programs.SETS`."""
    if gemm == "fused-wgmma" and (weight.group_scales.shape[1] % 16 or weight.group_size.bit_count() > 1):
        gemm = "wgmma"  # TMA cannot read such rows of scales
    run = _one_pass if gemm.startswith("fused") else _two_passes
    if fusion is None:
        return run(gemm, x, weight, bias, _PLAIN)
    # A branch reads the activated input too.
    if fusion.act and (fusion.up is not None or (fusion.act == "rms_norm" and fusion.act_weight is None)):
        x, fusion = unfused.activate(x, fusion), fusion._replace(act=None)
    # Only the Hopper GEMM absorbs a branch: 16-bit, in rows of whole 16 bytes for TMA.
    if fusion.up is not None and (gemm != "wgmma" or x.dtype == torch.float32 or fusion.up.shape[1] % 8):
        return unfused.finish(run(gemm, x, weight, bias, _PLAIN), x, fusion)
    return run(gemm, x, weight, bias, fusion)


def quantize_activations(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    values, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    weight = Packed(values, values, scales, 16, rotation)
    _prepare(x, len(x), values.data_ptr(), scales.data_ptr(), weight, _weight_fields(weight, 0, 0, x.shape[1]), 0)
    return values, scales


def decode(weight: Packed) -> Tensor:
    decoded = weight.codes.new_empty(weight.shape)
    _prepare(weight.row_scales, 0, 0, 0, weight, _weight_fields(weight, 0, *weight.shape), decoded.data_ptr())
    return decoded
