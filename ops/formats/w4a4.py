"""W4A4: rotated 4-bit integers with a scale for each row."""

from __future__ import annotations

import torch
from comfy_kitchen.tensor import TensorCoreConvRotW4A4Layout
from torch import Tensor

from .base import Format
from .decoding import DENSE, Decoded, LayerTensors, Tensors, by_kitchen


class W4A4(Format):
    name = "convrot_w4a4"
    bits = 4
    is_always_rotated = True
    most_error = 0.16

    def decode(self, layer: LayerTensors) -> Decoded:
        n, width = layer.take_matrix("weight", torch.int8)
        layer.take("weight_scale", DENSE, (n,), (n, 1))
        self.check_rotation(2 * width)

        def rows(t: Tensors, span: slice) -> Tensor:
            params = {"scale": t["weight_scale"][span].flatten().float(), "convrot_groupsize": self.rotation}
            return by_kitchen(TensorCoreConvRotW4A4Layout, t["weight"][span], 2 * width, **params)

        return Decoded("W4A4", self.bits, (n, 2 * width), rows)
