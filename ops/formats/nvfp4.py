"""NVFP4: 4-bit floats, with an FP8 scale for every 16 and one scale for all."""

from __future__ import annotations

import torch
from comfy_kitchen.tensor import TensorCoreNVFP4Layout
from torch import Tensor

from .base import Format
from .decoding import DENSE, Decoded, LayerTensors, Tensors, as_fp8, by_kitchen, swizzled_rows


class NVFP4(Format):
    name = "nvfp4"
    bits = 4
    padding = 16
    most_error = 0.16

    def decode(self, layer: LayerTensors) -> Decoded:
        n, width = layer.take_matrix("weight", torch.uint8)
        if width % 8:
            raise layer.mismatch("weight")
        layer.take_swizzled(torch.float8_e4m3fn, n, width // 8)
        layer.take("weight_scale_2", DENSE, (), (1,))

        def rows(t: Tensors, span: slice) -> Tensor:
            whole, blocks = t["weight_scale_2"].float(), as_fp8(swizzled_rows(t["weight_scale"], span))
            return by_kitchen(TensorCoreNVFP4Layout, t["weight"][span], 2 * width, scale=whole, block_scale=blocks)

        return Decoded("NVFP4", self.bits, (n, 2 * width), rows)
