"""Linear layers as launches: `prepare`, then a GEMM for each slab of weight rows.

CPU time matters as much as the kernels, so all that a `Call` decides is worked out once. A run then
sets addresses, as plain integers, and takes one block of scratch from torch's allocator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from .. import codec, torch_internals
from ..types import Call, Fusion, Layer, LayerSpec, WeightSpec, ceil_div, slab_rows, spans
from . import builds, tiles
from .arguments import ACTIVATIONS, MAX_JOINED, Columns, Decoding, GemvArguments, GemvLayer, Output
from .driver import Launch
from .gemms import Dequant, Gemm
from .operands import address, point_at, point_at_vectors, weight_sizes
from .prepare import Prepare

_THIN_RANK = 32  # up to which `down` has too few rows for the tiles of the main GEMM to fill the card


def _aligned(nbytes: int) -> int:
    return nbytes + 1023 & -1024


def _output_maker(call: Call) -> Callable[[], Tensor]:
    shape = (*call.shape[:-1], call.n)
    return partial(
        torch_internals.empty, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), call.dtype
    )


class _Piece(NamedTuple):
    """Rows of one layer's weight."""

    layer: int  # its index in the call
    first_row: int
    spec: WeightSpec  # of these rows alone


class _Slab(NamedTuple):
    """One GEMM. Only layers with no branch share one."""

    pieces: list[tuple[int, int, Columns, Decoding | None]]  # the layer, its first row, and the fields that it fills
    first_byte: int  # in a row of the joined output
    prepare: Prepare | None  # None where the activations are quantized already and nothing is decoded
    down: Gemm | None  # makes the branch's x @ down.T from the quantized activations
    gemm: Gemm


def slabs(layers: Sequence[LayerSpec], in_registers: bool) -> list[list[_Piece]]:
    """The weight rows of each GEMM. Decoded weights lie side by side in the scratch, so that one can take several."""
    found: list[list[_Piece]] = []
    is_open = False
    for index, (spec, rank, _) in enumerate(layers):
        decodes = spec.bits != 8 and not in_registers
        for rows in spans(spec.n, slab_rows(spec.n, spec.k) if decodes else spec.n):
            piece, joins = _Piece(index, rows.start, spec._replace(n=rows.stop - rows.start)), decodes and not rank
            total = piece.spec.n + sum(each.spec.n for each in found[-1]) if found else 0
            if is_open and joins and len(found[-1]) < MAX_JOINED and slab_rows(total, spec.k) == total:
                found[-1].append(piece)
            else:
                found.append([piece])
            is_open = joins
    return found


def is_one_slab(kind: type[Gemm], call: Call) -> bool:
    """Then its last launch writes all of the output."""
    return len(slabs(call.layers, kind.decodes_in_registers)) == 1


class Linears:
    """A `Call` on one kind of GEMM. `program_of` names its set of `programs.SETS` for a width in bits."""

    def __init__(self, kind: type[Gemm], program_of: Callable[[int], str], call: Call) -> None:
        device, dtype, m, k = call.device.index, call.dtype, call.m, call.k
        self._device, self._m, self._k, self._itemsize = device, m, k, dtype.itemsize
        self._new_output = _output_maker(call)
        self._slabs: list[_Slab] = []

        decoded_bytes = column = 0
        for pieces in slabs(call.layers, kind.decodes_in_registers):
            (index, first_row, spec), specs = pieces[0], [piece.spec for piece in pieces]
            _, rank, has_int8_down = call.layers[index]
            decoded = [] if spec.bits == 8 or kind.decodes_in_registers else specs
            prepare = down = None
            if decoded or not column:
                prepare = Prepare(
                    device, dtype, 0 if column else m, k, spec.rotation, decoded, call.act, kind.interleaved
                )
            if has_int8_down and not first_row:
                is_thin = rank <= _THIN_RANK or kind.decodes_in_registers
                down_kind, program = (Dequant, "lora-down") if is_thin else (kind, program_of(8))
                down = down_kind(program, device, dtype, m, WeightSpec(rank, k, 8, 0, spec.rotation, False), rank, 0)

            *firsts, n = accumulate((spec.n for spec in specs), initial=0)
            gemm = kind(program_of(spec.bits), device, dtype, m, spec._replace(n=n), call.n, rank)
            fields = []
            for i, piece in enumerate(pieces):
                gemm.output.layers[i].first = firsts[i]
                decoding = prepare.decodings[i] if prepare and decoded else None
                fields.append((piece.layer, piece.first_row, gemm.output.layers[i], decoding))
            self._slabs.append(_Slab(fields, column * dtype.itemsize, prepare, down, gemm))
            decoded_bytes, column = max(decoded_bytes, bool(decoded) * n * k), column + n

        # The scratch holds the INT8 activations, their scales, x @ down.T and the decoded slab.
        self._low_at = _aligned(m * (k + 4))
        self._decoded_at = self._low_at + _aligned(m * max(layer.rank for layer in call.layers) * dtype.itemsize)
        self._scratch_bytes = self._decoded_at + decoded_bytes

    def __call__(self, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
        m, residual, gate = self._m, fusion.residual, fusion.residual_scale
        out = residual if fusion.in_place and residual is not None else self._new_output()
        target, stream = out.data_ptr(), torch_internals.current_stream(self._device)
        values = torch_internals.allocate(self._scratch_bytes, stream)
        row_scales, low = values + m * self._k, 0
        try:
            for pieces, first_byte, prepare, down, gemm in self._slabs:
                decoded = values + self._decoded_at
                for index, first_row, columns, decoding in pieces:
                    weight, bias, dense_down, up, down_int8, _ = layers[index]
                    skipped = first_row * self._itemsize
                    columns.scales = weight.row_scales.data_ptr() + 4 * first_row
                    columns.bias = 0 if bias is None else bias.data_ptr() + skipped
                    if decoding is None:
                        decoded = weight.codes.data_ptr()
                    else:
                        point_at(decoding.weight, weight, first_row)
                        decoding.decoded = decoded + columns.first * self._k

                if down is None and not first_row:  # before `prepare`, so that PDL holds
                    dense_low = None if dense_down is None else codec.product(x.reshape(m, -1), dense_down.t())
                    low = address(dense_low)
                if prepare is not None:
                    if not first_byte:
                        prepare.read(x, fusion, values, row_scales)
                    prepare.launch(stream)
                if down is not None and down_int8 is not None:
                    output, low = down.output, values + self._low_at
                    output.out, output.row_scales = low, row_scales
                    output.layers[0].scales = down_int8.row_scales.data_ptr()
                    down(stream, values, down_int8, down_int8.codes.data_ptr(), 0, 0)

                output = gemm.output
                output.out, output.row_scales = target + first_byte, row_scales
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
            sizes = GemvLayer(output=Output(m=1, n=spec.n, k=spec.k, stride=call.n), weight=weight_sizes(spec))
            setattr(self._arguments, name, sizes)
            part = getattr(self._arguments, name)
            self._parts.append((part.output, part.output.layers[0], part.weight, spec.n * call.dtype.itemsize))
        self._new_output = _output_maker(call)
        function = builds.load(f"gemv{specs[0].bits}", self._device, call.dtype)[""]
        self._launch = Launch(function, (sum(blocks), 1)).with_arguments(self._arguments)

    def __call__(self, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
        out = self._new_output()
        self._arguments.x, target = x.data_ptr(), out.data_ptr()
        for (output, columns, weight, nbytes), layer in zip(self._parts, layers, strict=True):
            point_at(weight, layer.weight)
            output.out, columns.bias, columns.scales = target, address(layer.bias), layer.weight.row_scales.data_ptr()
            target += nbytes
        self._launch(torch_internals.current_stream(self._device))
        return out
