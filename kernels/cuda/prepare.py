"""The launch of `prepare`, which quantizes activations and decodes weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import torch_internals
from ..types import NORMS, Fusion, Packed, WeightSpec
from . import builds, programs, tiles
from .arguments import Decoding, PrepareArguments
from .driver import Launch
from .operands import input_sizes, point_at, point_at_input, weight_sizes


class Prepare:
    """For m rows of k activations, and the weights to decode. Either may be none."""

    def __init__(
        self, device: int, dtype: torch.dtype, m: int, k: int, rotation: int, weights: Sequence[WeightSpec] = (),
        act: str | None = None, interleave: bool = False, program: str = "prepare",
    ) -> None:  # fmt: skip
        grid = tiles.prepare(m, k, [spec.n for spec in weights])
        blocks = grid.row_blocks + sum(grid.weight_blocks)
        self.arguments = PrepareArguments(
            input=input_sizes(m, k, act),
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

        self._input, widths = self.arguments.input, [spec.bits for spec in weights]
        if m and k > programs.LONG_ROW:
            function = builds.load(programs.decoding("prepare-long", widths), device, dtype)["long"]
        else:
            rows = "normed" if act in NORMS else "plain"
            function = builds.load(programs.decoding(program, widths), device, dtype)[rows]
        self.launch = Launch(function, (blocks, 1), 32 * grid.teams * grid.team_warps).with_arguments(self.arguments)

    def read(self, x: Tensor, fusion: Fusion, values: int, row_scales: int) -> None:
        """Point it at the activations and at where they go."""
        self.arguments.values, self.arguments.row_scales = values, row_scales
        point_at_input(self._input, x, fusion)


def decode(weight: Packed) -> Tensor:
    decoded, device = weight.codes.new_empty(weight.shape), weight.codes.get_device()
    prepare = Prepare(device, torch.float32, 0, decoded.shape[1], weight.rotation, [weight.spec], program="decode")
    (decoding,) = prepare.decodings
    point_at(decoding.weight, weight)
    decoding.decoded = decoded.data_ptr()
    prepare.launch(torch_internals.current_stream(device))
    return decoded
