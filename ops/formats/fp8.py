"""FP8 with one scale, in either of its two types."""

from __future__ import annotations

from dataclasses import replace

import torch

from .base import Format
from .decoding import DECODED, DENSE, FP8, Decoded, LayerTensors, scaled
from .entry import Entry, Spec
from .marker import MARKER, marker_tensor


class E4M3(Format):
    name = "float8_e4m3fn"

    def decode(self, layer: LayerTensors) -> Decoded:
        return scaled(layer, "weight_scale", "FP8", (*FP8, *DENSE))


class E5M2(E4M3):
    name = "float8_e5m2"


def with_marker(weight: Entry, scale: Entry | None = None) -> tuple[Format, dict[str, Entry]]:
    """An FP8 weight that has no marker, with one scale or none, as a layer that ComfyUI holds in 8 bits.

    Nothing says that its activations may be rounded to FP8, so they are not.
    """
    stored = (E5M2 if weight.spec.dtype == torch.float8_e5m2 else E4M3)(weight_only=True)
    scale = scale or Entry.of(torch.ones((), device="cpu"))
    scale = scale.then(lambda value: value.float().reshape(()), Spec((), torch.float32))
    return stored, {"weight": weight, "weight_scale": scale, MARKER: Entry.of(marker_tensor(stored.marker()))}


def widened(entry: Entry, is_weight: bool) -> Entry:
    """A tensor of plain FP8, decoded."""
    wide = entry.then(lambda tensor: tensor.to(DECODED), Spec(entry.spec.shape, DECODED))
    was, parts = with_marker(entry) if is_weight and len(entry.spec.shape) == 2 else (None, None)
    return replace(wide, packed_share=1 / DECODED.itemsize, was=was, as_stored=parts)
