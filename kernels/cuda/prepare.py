"""The launch of `prepare`, which quantizes activations and decodes weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import torch_internals
from ..types import NORMS, Fusion, Packed, WeightSpec, row_stride
from . import builds, programs, tiles
from .arguments import ACTIVATIONS, Decoding, PrepareArguments
from .driver import Launch
from .operands import address, point_at, point_at_vectors, weight_sizes


class Prepare:
    """For m rows of k activations, and the weights to decode. Either may be none."""

    def __init__(
        self, device: int, dtype: torch.dtype, m: int, k: int, rotation: int, weights: Sequence[WeightSpec] = (),
        act: str | None = None, interleave: bool = False, program: str = "prepare",
    ) -> None:  # fmt: skip
        grid = tiles.prepare(m, k, [spec.n for spec in weights])
        blocks = grid.row_blocks + sum(grid.weight_blocks)
        self.arguments = PrepareArguments(
            m=m,
            k=k,
            activation=ACTIVATIONS.index(act or "none"),
            rotation=rotation,
            interleave=interleave,
            row_blocks=grid.row_blocks,
            row_share=tiles.row_share(blocks, grid.row_blocks),
            team_warps=grid.team_warps,
            teams=grid.teams,
        )
        self.decodings: list[Decoding] = self.arguments.decodings[: len(weights)]
        for decoding, spec, count in zip(self.decodings, weights, grid.weight_blocks, strict=True):
            decoding.weight, decoding.blocks = weight_sizes(spec), count

        self._m, self._is_norm, widths = m, act in NORMS, [spec.bits for spec in weights]
        if m and k > programs.LONG_ROW:
            function = builds.load(programs.decoding("prepare-long", widths), device, dtype)["long"]
        else:
            rows = "normed" if self._is_norm else "plain"
            function = builds.load(programs.decoding(program, widths), device, dtype)[rows]
        self.launch = Launch(function, (blocks, 1), self.arguments, 32 * grid.teams * grid.team_warps)

    def read(self, x: Tensor, fusion: Fusion, values: int, row_scales: int) -> None:
        """Point it at the activations and at where they go."""
        fields, prefix = self.arguments, fusion.prefix
        fields.x, fields.values, fields.row_scales = x.data_ptr(), values, row_scales
        fields.x_stride = x.shape[-1] if x.is_contiguous() else row_stride(x)
        if prefix is not None:
            fields.prefix, fields.prefix_columns = prefix.data_ptr(), prefix.shape[-1]
        if self._is_norm:
            fields.norm_weight, fields.norm_bias = address(fusion.act_weight), address(fusion.act_bias)
            fields.eps = fusion.eps
            point_at_vectors(fields.scale, fusion.scale, fusion.vector_index, self._m)
            point_at_vectors(fields.shift, fusion.shift, fusion.vector_index, self._m)


def decode(weight: Packed) -> Tensor:
    decoded, device = weight.codes.new_empty(weight.shape), weight.codes.get_device()
    prepare = Prepare(device, torch.float32, 0, decoded.shape[1], weight.rotation, [weight.spec], program="decode")
    (decoding,) = prepare.decodings
    point_at(decoding.weight, weight)
    decoding.decoded = decoded.data_ptr()
    prepare.launch(torch_internals.current_stream(device))
    return decoded
