"""Find and check the layers that a file holds in one of ComfyUI's quantized formats."""

from __future__ import annotations

import json
from dataclasses import replace

import torch

from ..errors import W6A8Error
from ..formats import MARKER, REDOWNLOAD, W4A8, W6A8, Format, check_w6a8, marker_tensor, parse_marker
from .base import Entry, Source, StoredLayer

_DENSE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _unfold_header_markers(source: Source) -> None:
    """Markers in the header override those of the layers, so they become the layers' own."""
    if (text := source.metadata.pop("_quantization_metadata", None)) is None:
        return
    try:
        markers = dict(json.loads(text)["layers"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise W6A8Error("its _quantization_metadata is damaged", REDOWNLOAD, file=source.name) from None
    for layer, marker in markers.items():
        if f"{layer}.weight" not in source.tensors and f"model.diffusion_model.{layer}.weight" in source.tensors:
            layer = f"model.diffusion_model.{layer}"
        source.tensors[f"{layer}.{MARKER}"] = Entry.of(marker_tensor(marker))
    source.native = False


def _stored_layer(parts: dict[str, Entry]) -> StoredLayer | None:
    specs = {name: entry.spec for name, entry in parts.items()}
    if MARKER not in parts:
        if "weight_s_rel" in parts or "weight_s_channel" in parts:
            raise W6A8Error(f"it has quantization scales but its {MARKER} marker is missing", REDOWNLOAD)
        if "weight" in parts and specs["weight"].dtype not in _DENSE:
            raise W6A8Error(f"its weight is {specs['weight'].dtype}", "Use the BF16, FP16 or FP32 original")
        return None
    stored = Format.from_marker(parse_marker(parts[MARKER].read().view(torch.uint8).numpy().tobytes()))
    if "weight" not in parts:
        raise W6A8Error("its weight is missing", REDOWNLOAD)
    shape = specs["weight"].shape
    if stored.name == W4A8 and "weight_s_rel" in specs:
        # Converters for older hosts label 6-bit layers as 4-bit. The packed width tells them apart.
        groups = specs["weight_s_rel"].shape[-1:]
        if shape[1:] == tuple(count * stored.group_size // 4 * 3 for count in groups):
            stored = replace(stored, name=W6A8)
    return StoredLayer(stored, check_w6a8(stored, specs) if stored.name == W6A8 else shape)


def read_markers(source: Source) -> None:
    _unfold_header_markers(source)
    for layer, parts in source.by_layer().items():
        try:
            stored = _stored_layer(parts)
        except W6A8Error as error:
            raise error.at(source.name, layer) from None
        if stored:
            source.stored[layer] = stored
            if stored.format.name == W6A8:
                source.tensors[f"{layer}.{MARKER}"] = Entry.of(marker_tensor(stored.format.marker()))
