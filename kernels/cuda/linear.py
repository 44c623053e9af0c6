"""Linear layers as launches: `prepare`, then a GEMM for each slab of each weight.

Host time matters as much as the kernels, so all that a `Call` decides is worked out once. A run then
sets addresses, as plain integers, and takes one block of scratch from torch's allocator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from .. import codec, torch_internals
from ..types import Call, Fusion, Layer, WeightSpec, ceil_div, slab_rows, spans
from . import programs, tiles
from .arguments import ACTIVATIONS, GemvArguments, GemvLayer, Output
from .driver import Launch
from .gemms import Dequant, Gemm
from .operands import address, point_at, point_at_vectors, weight_sizes
from .prepare import Prepare


def _aligned(nbytes: int) -> int:
    return nbytes + 1023 & -1024


class _Slab(NamedTuple):
    layer: int  # its index in the call
    first_row: int  # in that layer's weight
    first_byte: int  # in a row of the joined output
    prepare: Prepare | None  # None where the activations are quantized already and nothing is decoded
    decodes: bool
    down: Gemm | None  # makes the branch's x @ down.T from the quantized activations
    gemm: Gemm


class Linears:
    """A `Call` on one kind of GEMM. `program_of` names its set of `programs.SETS` for a width in bits."""

    def __init__(self, kind: type[Gemm], program_of: Callable[[int], str], call: Call) -> None:
        device, dtype, m, k = call.device.index, call.dtype, call.m, call.k
        self._device, self._m, self._k, self._itemsize = device, m, k, dtype.itemsize
        self._out_shape = (*call.shape[:-1], call.n)
        self._slabs: list[_Slab] = []

        decoded_bytes = column = 0
        for index, (spec, rank, has_int8_down) in enumerate(call.layers):
            decodes = spec.bits != 8 and not kind.decodes_in_registers
            for rows in spans(spec.n, slab_rows(spec.n, k) if decodes else spec.n):
                n, prepare, down = rows.stop - rows.start, None, None
                if not self._slabs:
                    prepare = Prepare(device, dtype, m, spec, decodes * n, call.act, kind.interleaved)
                elif decodes:
                    prepare = Prepare(device, dtype, 0, spec, n)
                if has_int8_down and not rows.start:
                    down_spec = WeightSpec(rank, k, 8, 0, spec.rotation, False)
                    down = Dequant("lora-down", device, dtype, m, down_spec, rank, rank, 0)
                gemm = kind(program_of(spec.bits), device, dtype, m, spec, n, call.n, rank)
                self._slabs.append(_Slab(index, rows.start, column * dtype.itemsize, prepare, decodes, down, gemm))
                decoded_bytes, column = max(decoded_bytes, decodes * n * k), column + n

        # The scratch holds the INT8 activations, their scales, x @ down.T and the decoded slab.
        self._low_at = _aligned(m * (k + 4))
        self._decoded_at = self._low_at + _aligned(m * max(layer.rank for layer in call.layers) * dtype.itemsize)
        self._scratch_bytes = self._decoded_at + decoded_bytes

    def __call__(self, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
        m, residual, gate = self._m, fusion.residual, fusion.residual_scale
        out = residual if fusion.in_place and residual is not None else x.new_empty(self._out_shape)
        target, stream = out.data_ptr(), torch_internals.current_stream(self._device)
        values = torch_internals.allocate(self._scratch_bytes, stream)
        row_scales, low = values + m * self._k, 0
        try:
            for index, first_row, first_byte, prepare, decodes, down, gemm in self._slabs:
                layer = layers[index]
                weight, bias, up = layer.weight, layer.bias, layer.up
                if layer.down is not None and down is None and not first_row:  # before `prepare`, so that PDL holds
                    dense_low = codec.product(x.reshape(m, -1), layer.down.t())

                decoded = values + self._decoded_at if decodes else weight.codes.data_ptr()
                if prepare is not None:
                    if not first_byte:
                        prepare.read(x, fusion, values, row_scales)
                    if decodes:
                        point_at(prepare.weight, weight, first_row)
                        prepare.arguments.decoded = decoded
                    prepare.launch(stream)

                if down is not None and layer.down_int8 is not None:
                    output, low = down.output, values + self._low_at
                    output.out, output.row_scales = low, row_scales
                    output.column_scales = layer.down_int8.row_scales.data_ptr()
                    down(stream, values, layer.down_int8, 0, 0, 0)
                elif not first_row:
                    low = 0 if up is None else dense_low.data_ptr()

                output, skipped = gemm.output, first_row * self._itemsize
                output.out, output.row_scales = target + first_byte, row_scales
                output.column_scales = weight.row_scales.data_ptr() + 4 * first_row
                output.bias = 0 if bias is None else bias.data_ptr() + skipped
                if residual is not None:
                    output.residual = residual.data_ptr() + first_byte
                    point_at_vectors(output.gate, gate, fusion.vector_index, m, first_byte)
                gemm(stream, values, weight, decoded, low, 0 if up is None else up.data_ptr() + skipped * gemm.rank)
        finally:
            torch_internals.free(values)  # reused only by later work on this stream
        return out


class Gemv:
    """A `Call` of one row on one or two layers of the same width in bits."""

    def __init__(self, call: Call) -> None:
        specs, self._device = [layer.weight for layer in call.layers], call.device.index
        rows = tiles.gemv_rows([spec.n for spec in specs], self._device)
        blocks = [ceil_div(spec.n, rows) for spec in specs]
        self._arguments = GemvArguments(
            activation=ACTIVATIONS.index(call.act or "none"),
            rotation=specs[0].rotation,
            first_blocks=blocks[0],
            rows=rows,
        )
        self._parts = []
        for name, spec in zip(("first", "second"), specs, strict=False):
            sizes = GemvLayer(output=Output(m=1, n=spec.n, k=spec.k, stride=call.n), weight=weight_sizes(spec, spec.n))
            setattr(self._arguments, name, sizes)
            part = getattr(self._arguments, name)
            self._parts.append((part.output, part.weight, spec.n * call.dtype.itemsize))
        self._out_shape = (*call.shape[:-1], call.n)
        function = programs.load(f"gemv{specs[0].bits}", self._device, call.dtype)[""]
        self._launch = Launch(function, (sum(blocks), 1), self._arguments)

    def __call__(self, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
        out = x.new_empty(self._out_shape)
        self._arguments.x, target = x.data_ptr(), out.data_ptr()
        for (output, weight, nbytes), layer in zip(self._parts, layers, strict=True):
            point_at(weight, layer.weight)
            output.out, output.bias, output.column_scales = (
                target,
                address(layer.bias),
                layer.weight.row_scales.data_ptr(),
            )
            target += nbytes
        self._launch(torch_internals.current_stream(self._device))
        return out
