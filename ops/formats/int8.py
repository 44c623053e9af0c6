"""INT8, with one scale or one for each row. The pack writes and runs it only rotated, which is called convrot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor

from ...kernels import codec, gptq
from ..quantize import quantizer
from ..quantize.encoding import Encoded, Task, stochastically, with_feedback
from .base import OwnFormat
from .decoding import Decoded, LayerTensors, scaled
from .entry import Spec


def _pack(codes: Tensor) -> Tensor:
    return (codes ^ 128).view(torch.int8)


class INT8(OwnFormat):
    name = "int8_tensorwise"
    option = "int8"
    typical_errors: ClassVar = {0: 0.0085}
    most_error = 0.025

    @classmethod
    def claims_unnamed(cls, marker: Mapping[str, Any]) -> bool:
        """ComfyUI-INT8-Fast and comfy-quants write these keys, and no format."""
        return not marker.keys().isdisjoint(("convrot", "convrot_groupsize", "per_row"))

    @property
    def label(self) -> str:
        return "INT8 convrot" if self.rotation else "INT8"

    def _specs(self, rows: tuple[int, ...], k: int) -> dict[str, Spec]:
        return {"weight": Spec((*rows, k), torch.int8), "weight_scale": Spec((*rows, 1), torch.float32)}

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        if task.stochastic:
            options = {"per_channel": True, "convrot": True}
            return stochastically(weight, task, self.rotation, TensorWiseINT8Layout, options)
        if task.hessian is not None:
            return with_feedback(weight, task, self.group_size, self.rotation, gptq.eight_bit_grid, _pack)

        n, k = weight.shape
        values, scales = weight.new_empty(n, k, dtype=torch.int8), weight.new_empty(n, 1, dtype=torch.float32)
        norms = weight.new_empty(2, n, dtype=torch.float32)

        def fit(span: slice) -> None:
            rows = codec.rotate(weight[span].detach().to(task.device), self.rotation)
            steps = quantizer.row_scales(rows)[:, None]
            exact = rows / steps
            rounded = exact.round()
            values[span], scales[span] = rounded.to(torch.int8), steps
            norms[0, span], norms[1, span] = (rounded - exact).norm(dim=1), exact.norm(dim=1)

        for span in quantizer.in_pieces(fit, n, (1 << (22 if task.device.type == "cpu" else 24)) // k):
            task.tick((span.stop - span.start) * k)
        return Encoded({"weight": values, "weight_scale": scales}, float(quantizer.relative_error(norms, scales[:, 0])))

    def decode(self, layer: LayerTensors) -> Decoded:
        rotated = scaled(layer, "weight_scale", self.label, (torch.int8,))
        if not self.rotation:
            return rotated
        self.check_rotation(rotated.shape[1])
        return rotated._replace(rows=lambda t, span: codec.rotate(rotated.rows(t, span), self.rotation))
