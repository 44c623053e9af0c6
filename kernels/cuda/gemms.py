"""The launch of each GEMM, for one slab of weight rows. All that a shape decides is filled in once."""

from __future__ import annotations

from ctypes import Structure
from typing import Any

import torch

from ..types import Packed, WeightSpec, ceil_div
from . import arguments, builds, tiles
from .arguments import Output
from .driver import Launch, tensor_map
from .operands import point_at, weight_sizes


class Gemm:
    """The caller points `output` at its tensors, and then calls this with the addresses of the operands."""

    decodes_in_registers = False  # otherwise `prepare` decodes the weight to scratch
    interleaved = False  # whether `prepare` must interleave the activations
    arguments: Any

    def __init__(
        self, name: str, device: int, dtype: torch.dtype, m: int, spec: WeightSpec, stride: int, rank: int
    ) -> None:
        """`name` is a set of `programs.SETS`, and `stride` that of the output."""
        self.m, self.n, self.k, self.rank = m, spec.n, spec.k, rank
        build, grid, self.box_rows = tiles.GRIDS[name](m, self.n, device)
        self.arguments = self._sizes(spec)
        self.arguments.output = Output(m=m, n=self.n, k=self.k, stride=stride)
        self.output: Output = self.arguments.output
        self.launch = Launch(builds.load(name, device, dtype)[build], grid).with_arguments(self.arguments)

    def _sizes(self, spec: WeightSpec) -> Structure:
        raise NotImplementedError

    def __call__(self, stream: int, values: int, weight: Packed, decoded: int, low: int, up: int) -> None:
        raise NotImplementedError


class Mma(Gemm):
    def _sizes(self, spec: WeightSpec) -> Structure:
        return arguments.GemmMmaArguments(branch=arguments.Branch(rank=self.rank))

    def __call__(self, stream: int, values: int, weight: Packed, decoded: int, low: int, up: int) -> None:
        fields = self.arguments
        fields.a, fields.b = values, decoded
        if low:
            fields.branch.low, fields.branch.up = low, up
        self.launch(stream)


class Wgmma(Gemm):
    def _sizes(self, spec: WeightSpec) -> Structure:
        return arguments.GemmWgmmaArguments(branch_steps=ceil_div(2 * self.rank, 128))

    def __call__(self, stream: int, values: int, weight: Packed, decoded: int, low: int, up: int) -> None:
        fields = self.arguments
        fields.a = tensor_map(values, self.m, self.k, 128)
        fields.b = tensor_map(decoded, self.n, self.k, self.box_rows)
        if low:
            fields.low = tensor_map(low, self.m, 2 * self.rank, 128)
            fields.up = tensor_map(up, self.n, 2 * self.rank, self.box_rows)
        self.launch(stream)


class Dequant(Gemm):
    decodes_in_registers = True

    def _sizes(self, spec: WeightSpec) -> Structure:
        return arguments.DequantGemmArguments(weight=weight_sizes(spec), branch=arguments.Branch(rank=self.rank))

    def __call__(self, stream: int, values: int, weight: Packed, decoded: int, low: int, up: int) -> None:
        fields = self.arguments
        point_at(fields.weight, weight)
        fields.values = values
        if low:
            fields.branch.low, fields.branch.up = low, up
        self.launch(stream)


class DequantWgmma(Gemm):
    decodes_in_registers = interleaved = True

    def _sizes(self, spec: WeightSpec) -> Structure:
        self.groups = spec.k // spec.group_size
        return arguments.DequantGemmWgmmaArguments(group_shift=spec.group_size.bit_length() - 5)

    def __call__(self, stream: int, values: int, weight: Packed, decoded: int, low: int, up: int) -> None:
        fields, codes, row_bytes = self.arguments, weight.codes.data_ptr(), weight.codes.shape[1]
        fields.values = tensor_map(values, self.m, self.k, self.box_rows)
        fields.nibbles = tensor_map(codes, self.n, row_bytes, 128)
        fields.tops = tensor_map(codes, self.n, row_bytes, 128, 256 // 8 * (weight.bits - 4))
        fields.scales = tensor_map(weight.group_scales.data_ptr(), self.n, self.groups, 128, 16)
        self.launch(stream)
