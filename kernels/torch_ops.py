"""The entry points: they check their arguments, and are custom ops to torch.compile."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from . import codec, dispatch, eager
from .types import HEAD_WIDTHS, Fusion, Packed, row_stride, spans
from .unfused import ACTIVATIONS, GATES

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _dense(t: Tensor) -> Tensor:
    """Kernels read contiguous rows 16 bytes at a time."""
    return t if t.is_contiguous() and not t.data_ptr() % 16 else t.clone(memory_format=torch.contiguous_format)


def _operand(t: Tensor, x: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if t.shape != shape or t.get_device() != x.get_device():
        raise ValueError(f"W6A8 needs {name} of shape {shape} on {x.device}, got {tuple(t.shape)} on {t.device}.")
    return _dense(t if t.dtype is x.dtype else t.to(x.dtype))


def _dense_weight(weight: Packed) -> Packed:
    codes, group_scales, row_scales = weight[:3]
    aligned = not (codes.data_ptr() | group_scales.data_ptr()) % 16
    if aligned and codes.is_contiguous() and group_scales.is_contiguous() and row_scales.is_contiguous():
        return weight
    return Packed(_dense(codes), _dense(group_scales), _dense(row_scales), *weight[3:])


def _run(x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion | None, tally: Counter[str] | None) -> Tensor:
    (n, k), shape = weight.shape, x.shape
    led = 0 if fusion is None or fusion.lead is None else fusion.lead.shape[-1]
    if shape[-1] != (2 if fusion is not None and fusion.act == "swiglu" else 1) * (k - led):
        raise ValueError(f"An input of shape {tuple(shape)} does not fit a W6A8 weight of shape {(n, k)}.")
    if x.dtype not in _DTYPES or x.get_device() != weight.codes.get_device():
        raise ValueError(f"W6A8 needs BF16, FP16 or FP32 input on {weight.codes.device}, got {x.dtype} on {x.device}.")
    if not (m := x.numel() // shape[-1]) or not n:
        return x.new_empty(*shape[:-1], n)
    if bias is not None:
        bias = _operand(bias, x, (n,), "a bias")
    if fusion is not None:
        fusion = _checked(fusion, x, n, k)
    return dispatch.linear(x if led and row_stride(x) else _dense(x), m, _dense_weight(weight), bias, fusion, tally)


def _checked(fusion: Fusion, x: Tensor, n: int, k: int) -> Fusion:
    act, act_weight, eps, residual, residual_scale, down, up, lead, down_int8 = fusion
    if act is not None and act not in ACTIVATIONS:
        raise ValueError(f"W6A8 fuses only the activations {ACTIVATIONS}, not {act!r}.")
    if (residual is None) != (residual_scale is None) or (down is None) != (up is None):
        raise ValueError("W6A8 needs a residual with its scale, and a down projection with its up projection.")
    if act_weight is not None:
        act_weight = _operand(act_weight, x, (k,), "a norm weight")
    if residual is not None and residual_scale is not None:
        residual = _operand(residual, x, (*x.shape[:-1], n), "a residual")
        residual_scale = _operand(residual_scale, x, (n,), "a residual scale")
    if down is not None and up is not None:
        rank = down.shape[0]
        down, up = _operand(down, x, (rank, k), "a down projection"), _operand(up, x, (n, rank), "an up projection")
    if lead is not None:
        if act not in GATES or not lead.shape[-1] or lead.shape[-1] % 16:
            raise ValueError(f"W6A8 takes leading columns only in multiples of 16, and before one of {GATES}.")
        lead = _operand(lead, x, (*x.shape[:-1], lead.shape[-1]), "leading columns")
    return Fusion(act, act_weight, eps, residual, residual_scale, down, up, lead, down_int8)


@torch.library.custom_op("comfy_w6a8::linear", mutates_args=())
def _linear_op(
    x: Tensor, codes: Tensor, group_scales: Tensor, row_scales: Tensor, group_size: int, rotation: int,
    bits: int, codebook: Tensor | None, bias: Tensor | None, act: str | None, act_weight: Tensor | None, eps: float,
    residual: Tensor | None, residual_scale: Tensor | None, down: Tensor | None, up: Tensor | None,
    lead: Tensor | None = None,
) -> Tensor:  # fmt: skip
    weight = Packed(codes, group_scales, row_scales, group_size, rotation, bits, codebook)
    return _run(x, weight, bias, Fusion(act, act_weight, eps, residual, residual_scale, down, up, lead), None)


@_linear_op.register_fake
def _(x: Tensor, codes: Tensor, *rest: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[0])


def linear(
    x: Tensor,
    weight: Packed,
    bias: Tensor | None = None,
    fusion: Fusion | None = None,
    tally: Counter[str] | None = None,
) -> Tensor:
    """`x @ weight.T + bias` with INT8 activations, in the dtype of x. `tally` counts the kernel that ran."""
    # The custom op costs more host time than a small layer takes, so only tracers go through it.
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta:
        return _linear_op(x, *weight, bias, *(fusion or Fusion())[:8])
    return _run(x, weight, bias, fusion, tally)


def head_norm(x: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    """Torch's `rms_norm` over the last dimension. Heads that are a view of a wider tensor are not copied first."""
    *outer, last = x.stride()
    heads = x.dim() == 4 and weight.shape == x.shape[3:] and x.shape[3] in HEAD_WIDTHS and x.numel()
    alike = x.dtype is weight.dtype and x.dtype in _DTYPES and x.get_device() == weight.get_device()
    trained = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if trained or not (heads and alike) or last != 1 or (outer[0] | outer[1] | outer[2]) % 8 or x.data_ptr() % 16:
        return eager.head_norm(x, weight, eps)
    return dispatch.head_norm(x, _dense(weight), torch.finfo(torch.float32).eps if eps is None else eps)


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
    weight = _dense_weight(Packed(codes, group_scales, row_scales, group_size, rotation, bits, codebook))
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
