"""Check the operands of a call, and put them in the form that kernels read: the input's dtype, in aligned rows."""

from __future__ import annotations

import torch
from torch import Tensor

from .types import ACTIVATIONS, GATES, HALVING, NORMS, Fusion, Layer, LayerSpec, Packed, row_stride

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def dense(t: Tensor) -> Tensor:
    """Kernels read contiguous rows 16 bytes at a time."""
    return t if t.is_contiguous() and not t.data_ptr() % 16 else t.clone(memory_format=torch.contiguous_format)


def strided(t: Tensor) -> Tensor:
    """The same where the rows need only be evenly spaced."""
    return t if (t.is_contiguous() and not t.data_ptr() % 16) or row_stride(t) else dense(t)


def dense_weight(weight: Packed) -> Packed:
    codes, group_scales, row_scales = weight[:3]
    aligned = not (codes.data_ptr() | group_scales.data_ptr()) % 16
    if aligned and codes.is_contiguous() and group_scales.is_contiguous() and row_scales.is_contiguous():
        return weight
    return Packed(dense(codes), dense(group_scales), dense(row_scales), *weight[3:])


def like_input(t: Tensor, x: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if t.shape != shape or t.get_device() != x.get_device():
        raise ValueError(f"W6A8 needs {name} of shape {shape} on {x.device}, got {tuple(t.shape)} on {t.device}.")
    is_ready = t.dtype is x.dtype and t.is_contiguous() and not t.data_ptr() % 16
    return t if is_ready else dense(t.to(x.dtype))


def row_vectors(t: Tensor, x: Tensor, width: int, name: str, index: Tensor | None = None) -> Tensor:
    """Vectors that share the rows of x evenly. They are [..., width], and broadcast over a batch as in torch."""
    shape = t.shape
    if shape[-1] != width or t.get_device() != x.get_device():
        raise ValueError(f"W6A8 needs {name} of width {width} on {x.device}, got {tuple(shape)} on {t.device}.")
    if t.numel() != width and index is None:
        if len(shape) == x.dim() == 3 and shape[0] == 1:
            shape = (t := t.expand(len(x), -1, -1)).shape
        count = t.numel() // width
        if not count or x.numel() // x.shape[-1] % count or (len(shape) == x.dim() == 3 and shape[0] != len(x)):
            raise ValueError(f"W6A8 cannot share {name} of shape {tuple(shape)} among the rows of {tuple(x.shape)}.")
    return strided(t if t.dtype is x.dtype else t.to(x.dtype))


def layer(
    x: Tensor, weight: Packed, bias: Tensor | None = None, down: Tensor | None = None, up: Tensor | None = None,
    down_int8: Packed | None = None,
) -> Layer:  # fmt: skip
    """For inputs of the dtype and device of x. It may be kept for further calls."""
    if x.dtype not in DTYPES or x.get_device() != weight.codes.get_device():
        raise ValueError(f"W6A8 needs BF16, FP16 or FP32 input on {weight.codes.device}, got {x.dtype} on {x.device}.")
    if (down is None) != (up is None):
        raise ValueError("W6A8 needs a down projection with its up projection.")

    spec, rank = weight.spec, 0 if down is None else len(down)
    if bias is not None:
        bias = like_input(bias, x, (spec.n,), "a bias")
    if down is None or up is None or not rank:
        return Layer(dense_weight(weight), bias, None, None, None, LayerSpec(spec, 0, False))
    down = like_input(down, x, (rank, spec.k), "a down projection")
    up = like_input(up, x, (spec.n, rank), "an up projection")
    return Layer(dense_weight(weight), bias, down, up, down_int8, LayerSpec(spec, rank, down_int8 is not None))


def check_width(x: Tensor, fusion: Fusion, n: int, k: int) -> None:
    prefix_columns = 0 if fusion.prefix is None else fusion.prefix.shape[-1]
    if x.shape[-1] != (2 if fusion.act in HALVING else 1) * (k - prefix_columns):
        raise ValueError(f"An input of shape {tuple(x.shape)} does not fit a W6A8 weight of shape {(n, k)}.")


def checked_fusion(fusion: Fusion, x: Tensor, n: int, k: int) -> Fusion:
    act, weight, eps, residual, gate, prefix, bias, scale, shift, in_place, index = fusion
    if index is not None:
        found = index.dtype, index.shape, index.stride(), index.get_device()
        if found != (torch.int32, (x.numel() // x.shape[-1],), (1,), x.get_device()):
            raise ValueError("W6A8 needs a vector index of int32, with one entry for each row, on the input's device.")
    if act in NORMS:
        weight = weight if weight is None else like_input(weight, x, (k,), "a norm weight")
        bias = bias if bias is None else like_input(bias, x, (k,), "a norm bias")
        scale = scale if scale is None else row_vectors(scale, x, k, "a scale", index)
        shift = shift if shift is None else row_vectors(shift, x, k, "a shift", index)
    elif act == "sigmoid_gate":
        if scale is None or shift is not None or bias is not None:
            raise ValueError("W6A8 needs a scale, and nothing else, for a sigmoid gate.")
        scale = row_vectors(scale, x, k, "a gate", index)
    elif act is not None and act not in ACTIVATIONS:
        raise ValueError(f"W6A8 fuses only the activations {ACTIVATIONS}, not {act!r}.")
    elif scale is not None or shift is not None or bias is not None:
        raise ValueError(f"W6A8 modulates only after one of {NORMS}.")

    if residual is not None:
        given, residual = residual, like_input(residual, x, (*x.shape[:-1], n), "a residual")
        if in_place and residual is not given:
            raise ValueError("W6A8 writes only over a contiguous residual of the input's dtype.")
        gate = gate if gate is None else row_vectors(gate, x, n, "a residual scale", index)
    elif gate is not None:
        raise ValueError("W6A8 needs a residual with its scale.")

    if prefix is not None:
        if act not in GATES or not prefix.shape[-1] or prefix.shape[-1] % 16:
            raise ValueError(f"W6A8 takes a prefix only of a multiple of 16 columns, and before one of {GATES}.")
        prefix = like_input(prefix, x, (*x.shape[:-1], prefix.shape[-1]), "a prefix")
    return Fusion._make((act, weight, eps, residual, gate, prefix, bias, scale, shift, in_place, index))
