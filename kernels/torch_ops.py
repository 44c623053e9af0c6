"""The entry points: they check their arguments, and are custom ops to torch.compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from . import codec, dispatch, eager, operands, unfused
from .operands import DTYPES
from .types import HEAD_WIDTHS, DispatchKey, Fusion, Heads, Layer, Packed, Rope, spans

PLAIN = Fusion()


def joined_linear(x: Tensor, layers: Sequence[Layer], fusion: Fusion, tallies: Sequence[Counter[str]] = ()) -> Tensor:
    """The outputs of layers that share an input and a rotation, side by side. The input is quantized once."""
    n, k = layers[0].spec.weight[:2]
    for layer in layers[1:]:
        n += layer.spec.weight.n
    operands.check_width(x, fusion, n, k)
    if not x.numel() or not n:
        return x.new_empty(*x.shape[:-1], n)
    if fusion is not PLAIN:
        fusion = operands.checked_fusion(fusion, x, n, k)
    return dispatch.linear(operands.strided(x), layers, fusion, tallies)


@torch.library.custom_op("comfy_w6a8::linear", mutates_args=())
def _linear_op(
    x: Tensor, codes: Tensor, group_scales: Tensor, row_scales: Tensor, group_size: int, rotation: int, bits: int,
    codebook: Tensor | None, bias: Tensor | None, down: Tensor | None, up: Tensor | None,
    down_codes: Tensor | None, down_scales: Tensor | None,
) -> Tensor:  # fmt: skip
    weight = Packed(codes, group_scales, row_scales, group_size, rotation, bits, codebook)
    down_int8 = None if down_codes is None or down_scales is None else Packed.of_int8(down_codes, down_scales, rotation)
    return joined_linear(x, (operands.layer(x, weight, bias, down, up, down_int8),), PLAIN)


@_linear_op.register_fake
def _(x: Tensor, codes: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])


def linear(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    fusion: Fusion | None = None,
    tally: Counter[str] | None = None,
    down: Tensor | None = None,
    up: Tensor | None = None,
    down_int8: Packed | None = None,
) -> Tensor:
    """`x @ weight.T + bias` with INT8 activations, in the dtype of x. `tally` counts the kernel that ran.

    `down` and `up` are a LoRA branch. With `down_int8`, which is `down` at 8 bits, it costs no pass over x.
    """
    fusion = fusion or PLAIN
    # The custom op costs more CPU time than a small layer takes, so only tracers go through it.
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        quantized = (down_int8.codes, down_int8.row_scales) if down_int8 else (None, None)
        out = _linear_op(unfused.activate(x, fusion), *weight, bias, down, up, *quantized)
        return unfused.add_residual(out, fusion)
    layer = operands.layer(x, weight, bias, down, up, down_int8)
    return joined_linear(x, (layer,), fusion, () if tally is None else (tally,))


def head_norm(x: Tensor, weight: Tensor | None, eps: float | None, centred: bool = False) -> Tensor:
    """Torch's `rms_norm` over the last dimension, or its `layer_norm`. Heads within a wider tensor are not copied."""
    *outer, last = x.stride()
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    heads = x.dim() == 4 and x.shape[3] in HEAD_WIDTHS and x.dtype in DTYPES and x.numel()
    alike = weight is None or (weight.shape, weight.dtype, weight.device) == (x.shape[3:], x.dtype, x.device)
    trained = torch.is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))
    if trained or not (heads and alike) or last != 1 or (outer[0] | outer[1] | outer[2]) % 8 or x.data_ptr() % 16:
        return eager.head_norm(x, weight, eps, centred)
    weight = weight if weight is None else operands.dense(weight)
    return dispatch.run("head_norm", DispatchKey(x.device, x.dtype), x, weight, eps, centred)


def _is_aligned(heads: Heads, q: Tensor) -> bool:
    for t in (heads.source, heads.target):
        batch_stride, stride, last = t.stride()
        if last != 1 or (batch_stride | stride) % 8 or t.data_ptr() % 16 or t.dtype is not q.dtype:
            return False
    shape = heads.source.shape
    return shape == heads.target.shape and shape[:2] == q.shape[:2] and shape[2] <= q.shape[2]


def _is_readable(rope: Rope, q: Tensor, head_width: int) -> bool:
    table, (batch, tokens, width) = rope.table, q.shape
    if table.dim() != 6 or table.dtype not in (torch.float32, q.dtype) or table.get_device() != q.get_device():
        return False
    batches, positions, heads, pairs, *matrix = table.shape
    fits = batches in (1, batch) and positions in (1, tokens) and heads in (1, width // head_width) and matrix == [2, 2]
    aligned = table.stride()[3:] == (4, 2, 1) and not table.data_ptr() % (4 * table.itemsize)
    return fits and aligned and 2 * pairs <= head_width and not pairs % (8 if rope.split else 4)


def _with_checked_norm(heads: Heads, per_head: bool, head_width: int) -> Heads:
    assert heads.norm_weight is not None
    span = head_width if per_head else heads.source.shape[2]
    weight = operands.like_input(heads.norm_weight, heads.source, (span,), "a norm weight")
    return heads if weight is heads.norm_weight else heads._replace(norm_weight=weight)


def qk_rope(q: Heads, k: Heads | None, v: Heads | None, head_width: int, rope: Rope | None) -> None:
    """Norm and rotate q and k into their targets, and copy v into its own. k and v may have fewer heads than q."""
    x, per_head = q.source, q.norm_weight is not None and len(q.norm_weight) == head_width
    if not x.numel():
        return
    q, k = _with_checked_norm(q, per_head, head_width), _with_checked_norm(k, per_head, head_width) if k else None
    usual = head_width in HEAD_WIDTHS and x.dtype in DTYPES and len(x) < 1 << 16
    usual = usual and all(heads is None or _is_aligned(heads, x) for heads in (q, k, v))
    if usual and (rope is None or _is_readable(rope, x, head_width)):
        dispatch.run("qk_rope", DispatchKey(x.device, x.dtype), q, k, v, head_width, rope)
    else:
        eager.qk_rope(q, k, v, head_width, rope)


def norm_residual(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, gate: Tensor | None = None) -> Tensor:
    """`residual + gate * rms_norm(x) * weight`. It may be written over x.

    The gate is as `Fusion.residual_scale`, and needs a residual.
    """
    width = x.shape[-1]
    weight = operands.like_input(weight, x, (width,), "a norm weight")
    residual = residual if residual is None else operands.like_input(residual, x, x.shape, "a residual")
    gate = gate if gate is None else operands.row_vectors(gate, x, width, "a gate")
    if width % 8 or x.dtype not in DTYPES or not x.numel():
        return eager.norm_residual(x, weight, eps, residual, gate)
    return dispatch.run("norm_residual", DispatchKey(x.device, x.dtype), operands.dense(x), weight, eps, residual, gate)


@torch.library.custom_op("comfy_w6a8::dequantize", mutates_args=())
def _dequantize_op(
    codes: Tensor,
    group_scales: Tensor,
    row_scales: Tensor,
    group_size: int,
    rotation: int,
    bits: int,
    codebook: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    weight = operands.dense_weight(Packed(codes, group_scales, row_scales, group_size, rotation, bits, codebook))
    n, k = weight.shape
    out = codes.new_empty(n, k, dtype=dtype)
    for span in spans(n, (1 << 23) // k // 16 * 16):
        slab = weight.rows(span)
        out[span] = codec.rotate(dispatch.decode(slab) * slab.row_scales[:, None], rotation)
    return out


@_dequantize_op.register_fake
def _(
    codes: Tensor,
    group_scales: Tensor,
    row_scales: Tensor,
    group_size: int,
    rotation: int,
    bits: int,
    codebook: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return codes.new_empty(codes.shape[0], codes.shape[1] * 8 // bits, dtype=dtype)


def dequantize(weight: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The dense weight, rotated back."""
    return _dequantize_op(*weight, dtype)
