"""The launch of `prepare`, which quantizes activations and decodes a weight."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import torch_internals
from ..types import NORMS, Fusion, Packed, WeightSpec, row_stride
from . import programs, tiles
from .arguments import ACTIVATIONS, PrepareArguments
from .driver import Launch
from .operands import address, point_at, point_at_vectors, weight_sizes


class Prepare:
    """For m rows of activations and n rows of a weight. Either may be 0."""

    def __init__(
        self, device: int, dtype: torch.dtype, m: int, spec: WeightSpec, n: int, act: str | None = None,
        interleave: bool = False,
    ) -> None:  # fmt: skip
        blocks, row_blocks, team_log2 = tiles.prepare(m, n, spec.k)
        self.arguments = PrepareArguments(
            weight=weight_sizes(spec, n),
            m=m,
            activation=ACTIVATIONS.index(act or "none"),
            rotation=spec.rotation,
            interleave=interleave,
            row_blocks=row_blocks,
            row_share=tiles.row_share(blocks, row_blocks),
            team_log2=team_log2,
        )
        self.weight, self._m, self._is_norm = self.arguments.weight, m, act in NORMS
        self.launch = Launch(programs.load("prepare", device, dtype)[self._is_norm], (blocks, 1), self.arguments)

    def read(self, x: Tensor, fusion: Fusion, values: int, row_scales: int) -> None:
        """Point it at the activations and at where they go."""
        fields, lead = self.arguments, fusion.lead
        fields.x, fields.values, fields.row_scales = x.data_ptr(), values, row_scales
        fields.x_stride = x.shape[-1] if x.is_contiguous() else row_stride(x)
        fields.lead, fields.lead_columns = (0, 0) if lead is None else (lead.data_ptr(), lead.shape[-1])
        if self._is_norm:
            fields.norm_weight, fields.norm_bias = address(fusion.act_weight), address(fusion.act_bias)
            fields.eps = fusion.eps
            point_at_vectors(fields.scale, fusion.scale, fusion.vector_index, self._m)
            point_at_vectors(fields.shift, fusion.shift, fusion.vector_index, self._m)


def quantize_activations(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    (m, k), device = x.shape, x.get_device()
    values, row_scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    prepare = Prepare(device, x.dtype, m, WeightSpec(0, k, 8, 0, rotation, False), 0)
    prepare.read(x, Fusion(), values.data_ptr(), row_scales.data_ptr())
    prepare.launch(torch_internals.current_stream(device))
    return values, row_scales


def decode(weight: Packed) -> Tensor:
    decoded, device = weight.codes.new_empty(weight.shape), weight.codes.get_device()
    prepare = Prepare(device, torch.float32, 0, weight.spec, len(decoded))
    point_at(prepare.weight, weight)
    prepare.arguments.decoded = decoded.data_ptr()
    prepare.launch(torch_internals.current_stream(device))
    return decoded
