"""The launches of the kernels that work row by row, without tensor cores."""

from __future__ import annotations

import threading
from ctypes import Structure
from functools import lru_cache

import torch
from torch import Tensor

from .. import torch_internals
from ..types import Fit, Fusion, Heads, Rope, ceil_div
from . import arguments, builds, programs
from .driver import Function, Launch
from .operands import address, input_sizes, point_at_input, point_at_vectors


class _Thread(threading.local):
    def __init__(self) -> None:
        self.launch_of = lru_cache(maxsize=256)(self._new_launch)  # making one takes longer than running it

    @staticmethod
    def _new_launch(function: Function, grid: tuple[int, int], shared: int) -> Launch:
        return Launch(function, grid, shared=shared)


_thread = _Thread()


def _launch(name: str, like: Tensor, grid: tuple[int, int], fields: Structure, shared: int = 0) -> None:
    device = like.get_device()
    launch = _thread.launch_of(builds.load(name, device, like.dtype)[""], grid, shared)
    launch.with_arguments(fields)(torch_internals.current_stream(device))


def fit_groups(
    rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool, dither: Tensor | None, bits: int = 6
) -> Fit:
    (n, k), fit = rotated.shape, Fit.empty(rotated, len(row_scales), group_size, emit)
    fields = arguments.SearchArguments(
        rotated=rotated.data_ptr(),
        row_scales=row_scales.data_ptr(),
        dither=address(dither),
        sums=fit.sums.data_ptr(),
        codes=address(fit.codes),
        group_scales=address(fit.group_scales),
        n=n,
        k=k,
        group_size=group_size,
    )
    _launch(f"search{bits}", rotated, (n, len(row_scales)), fields)
    return fit


def head_norm(x: Tensor, weight: Tensor | None, eps: float, centred: bool = False) -> Tensor:
    out, (outer, middle, inner, width), strides = x.new_empty(x.shape), x.shape, x.stride()
    fields = arguments.HeadNormArguments(
        out=out.data_ptr(),
        x=x.data_ptr(),
        weight=address(weight),
        outer_stride=strides[0],
        middle_stride=strides[1],
        inner_stride=strides[2],
        outer=outer,
        middle=middle,
        inner=inner,
        lanes_log2=(width // 8).bit_length() - 1,
        centred=centred,
        eps=eps,
    )
    _launch("head_norm", x, (ceil_div(x.numel(), 8 * 256), 1), fields)
    return out


def _point_at_heads(fields: arguments.Heads, heads: Heads) -> None:
    source, target = heads.source, heads.target
    fields.source, fields.target, fields.width = source.data_ptr(), target.data_ptr(), source.shape[2]
    fields.source_batch_stride, fields.source_stride, _ = source.stride()
    fields.target_batch_stride, fields.target_stride, _ = target.stride()
    fields.norm_weight, fields.eps = address(heads.norm_weight), heads.eps


def qk_rope(q: Heads, k: Heads | None, v: Heads | None, head_width: int, rope: Rope | None) -> None:
    assert q.norm_weight is not None
    fields = arguments.QkRopeArguments(head_width=head_width, norm_whole_rows=len(q.norm_weight) != head_width)
    for part, heads in ((fields.q, q), (fields.k, k), (fields.v, v)):
        if heads is not None:
            _point_at_heads(part, heads)
    if rope is not None:
        table = rope.table
        strides = [
            stride // 4 if size > 1 else 0 for size, stride in zip(table.shape[:3], table.stride(), strict=False)
        ]
        fields.table_batch_stride, fields.table_stride, fields.table_head_stride = strides
        fields.table, fields.float_table = table.data_ptr(), table.dtype == torch.float32
        fields.split, fields.rotated_columns = rope.split, 2 * table.shape[3]
    batch, tokens, _ = q.source.shape
    _launch("qk_rope", q.source, (tokens, batch), fields)


def norm_residual(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, gate: Tensor | None) -> Tensor:
    m = x.numel() // len(weight)
    fields = arguments.NormResidualArguments(
        out=x.data_ptr(),
        x=x.data_ptr(),
        residual=address(residual),
        weight=weight.data_ptr(),
        width=len(weight),
        eps=eps,
    )
    point_at_vectors(fields.gate, gate, None, m)
    _launch("norm_residual", x, (m, 1), fields)
    return x


def gated_residual(x: Tensor, fusion: Fusion) -> Tensor:
    assert fusion.residual is not None
    out, m = fusion.residual if fusion.in_place else x, x.numel() // x.shape[-1]
    fields = arguments.GatedResidualArguments(
        out=out.data_ptr(), x=x.data_ptr(), residual=fusion.residual.data_ptr(), width=x.shape[-1]
    )
    point_at_vectors(fields.gate, fusion.residual_scale, fusion.vector_index, m)
    _launch("gated_residual", x, (m, 1), fields)
    return out


def kronecker_mix(x: Tensor, fusion: Fusion, outer: Tensor, columns: int) -> Tensor:
    m, (outputs, inputs) = x.numel() // x.shape[-1], outer.shape
    out, k = x.new_empty(m * outputs, columns), inputs * columns
    fields = arguments.KroneckerMixArguments(
        input=input_sizes(m, k, fusion.act), outer=outer.data_ptr(), out=out.data_ptr(), outputs=outputs, inputs=inputs
    )
    point_at_input(fields.input, x, fusion)
    _launch("kronecker_mix", x, (m, 1), fields, programs.mix_shared_bytes(k * x.itemsize, outputs, inputs))
    return out
