"""Tensors as the fields of a kernel's argument."""

from __future__ import annotations

from torch import Tensor

from ..types import NORMS, Fusion, Packed, WeightSpec, ceil_div, row_stride
from .arguments import ACTIVATIONS, Input, RowVectors, Weight


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def weight_sizes(spec: WeightSpec) -> Weight:
    """`point_at` gives it its addresses."""
    group_size = spec.group_size or spec.k
    return Weight(
        n=spec.n,
        k=spec.k,
        bits=spec.bits,
        groups=spec.k // group_size,
        group_inverse=ceil_div(1 << 35, group_size),
        float_scales=spec.float_scales,
    )


def point_at(fields: Weight, weight: Packed, first_row: int = 0) -> None:
    fields.codes, fields.group_scales = weight.codes.data_ptr(), weight.group_scales.data_ptr()
    if first_row:
        fields.codes += first_row * weight.codes.shape[1]
        fields.group_scales += first_row * fields.groups * weight.group_scales.itemsize
    fields.codebook = address(weight.codebook)


def point_at_vectors(
    fields: RowVectors, vectors: Tensor | None, index: Tensor | None, m: int, skipped_bytes: int = 0
) -> None:
    """Without an index, the vectors share m rows evenly."""
    if vectors is None:
        fields.data = 0
        return
    count = vectors.numel() // vectors.shape[-1]
    fields.data, fields.rows = vectors.data_ptr() + skipped_bytes, m // count
    fields.index = address(index)
    fields.stride = row_stride(vectors) if count > 1 else 0


def input_sizes(m: int, k: int, act: str | None) -> Input:
    """`point_at_input` gives it its addresses."""
    return Input(m=m, k=k, activation=ACTIVATIONS.index(act or "none"))


def point_at_input(fields: Input, x: Tensor, fusion: Fusion) -> None:
    fields.x, fields.x_stride = x.data_ptr(), x.shape[-1] if x.is_contiguous() else row_stride(x)
    if (prefix := fusion.prefix) is not None:
        fields.prefix, fields.prefix_columns = prefix.data_ptr(), prefix.shape[-1]
    if fusion.act in NORMS:
        fields.norm_weight, fields.norm_bias = address(fusion.act_weight), address(fusion.act_bias)
        fields.eps = fusion.eps
        point_at_vectors(fields.scale, fusion.scale, fusion.vector_index, fields.m)
        point_at_vectors(fields.shift, fusion.shift, fusion.vector_index, fields.m)
    elif fusion.act == "sigmoid_gate":
        point_at_vectors(fields.scale, fusion.scale, fusion.vector_index, fields.m)
