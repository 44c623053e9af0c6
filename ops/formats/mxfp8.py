"""MXFP8: FP8 codes, of which every 32 share a power of two."""

from __future__ import annotations

import torch
from comfy_kitchen.tensor import TensorCoreMXFP8Layout
from torch import Tensor

from .base import Format
from .decoding import Decoded, LayerTensors, Tensors, by_kitchen, swizzled_rows
from .entry import Entry


class MXFP8(Format):
    name = "mxfp8"
    padding = 32

    def may_be_padded(self, weight: Entry) -> bool:
        """It forgets the true shape, which only the model knows."""
        if weight.peek and weight.peek().float():
            return False
        codes = weight.read().view(torch.uint8)
        return not (codes[-1].any() and codes[:, -1].any())

    def decode(self, layer: LayerTensors) -> Decoded:
        n, k = layer.take_matrix("weight", torch.float8_e4m3fn)
        if k % 32:
            raise layer.mismatch("weight")
        layer.take_swizzled(torch.float8_e8m0fnu, n, k // 32)

        def rows(t: Tensors, span: slice) -> Tensor:
            scales = swizzled_rows(t["weight_scale"], span).view(torch.float8_e8m0fnu)
            return by_kitchen(TensorCoreMXFP8Layout, t["weight"][span], k, scale=scales)

        return Decoded("MXFP8", self.bits, (n, k), rows)
