"""FP8 with one scale, in either of its two types."""

from __future__ import annotations

from .base import Format
from .decoding import DENSE, FP8, Decoded, LayerTensors, scaled


class E4M3(Format):
    name = "float8_e4m3fn"

    def decode(self, layer: LayerTensors) -> Decoded:
        return scaled(layer, "weight_scale", "FP8", (*FP8, *DENSE))


class E5M2(E4M3):
    name = "float8_e5m2"
