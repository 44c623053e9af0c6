"""Tensors as the fields of a kernel's argument."""

from __future__ import annotations

from torch import Tensor

from ..types import Packed, WeightSpec, ceil_div, row_stride
from .arguments import RowVectors, Weight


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
