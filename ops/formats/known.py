"""The list of formats, and finding the one that a layer has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import REDOWNLOAD, USE_ORIGINAL, W6A8Error
from .base import Dense, Format, OwnFormat
from .decoding import LayerTensors
from .entry import Entry
from .fp8 import E4M3, E5M2
from .int8 import INT8
from .marker import MARKER, WEIGHT_ONLY, read_marker
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4
from .w3a8 import W3A8
from .w4a4 import W4A4
from .w4a8 import W4A8
from .w5a8 import W5A8
from .w6a8 import W6A8

FORMATS: dict[str, type[Format]] = {
    kind.name: kind for kind in (INT8, W6A8, W5A8, W4A8, W3A8, W4A4, NVFP4, MXFP8, E4M3, E5M2)
}
BY_BITS = {kind.bits: kind for kind in FORMATS.values() if issubclass(kind, OwnFormat)}  # those that the pack runs
OWN_FORMATS = tuple(kind for kind in BY_BITS.values() if kind.option)  # those that it converts to

# What the format option takes.
AUTO = "auto"
TARGETS: dict[str, type[OwnFormat]] = {AUTO: W6A8} | {kind.option: kind for kind in OWN_FORMATS}


def from_marker(marker: Mapping[str, Any]) -> Format:
    """A format that only a newer ComfyUI knows has its name, and nothing else."""
    if not isinstance(name := marker.get("format"), str):
        raise W6A8Error(f"its {MARKER} marker names no format", REDOWNLOAD)
    if (kind := FORMATS.get(name)) is None:
        return Dense(name=name)

    nested = marker.get("params")
    fields = {**(nested if isinstance(nested, dict) else {}), **marker}
    try:
        group_size = int(fields.get("group_size", 16)) if kind.is_grouped else 0
        rotation = int(fields.get("convrot_groupsize", 256)) if kind.is_always_rotated or fields.get("convrot") else 0
    except (TypeError, ValueError, OverflowError):
        raise W6A8Error(f"its {MARKER} marker has a size that is no number", REDOWNLOAD) from None
    return kind(group_size, rotation, bool(marker.get(WEIGHT_ONLY)))


def format_of(parts: Mapping[str, Entry]) -> Format:
    """Of a layer that has a marker, even one that names no format, or its stand-in."""
    marker = read_marker(parts[MARKER])
    marker.setdefault("format", next((name for name, kind in FORMATS.items() if kind.claims_unnamed(marker)), None))
    if not isinstance(name := marker.get("format"), str) or name not in FORMATS:
        raise W6A8Error(f"its marker names the format {name!r:.80}, which this pack does not know", USE_ORIGINAL)
    others = (from_marker(marker | {"format": kind.name}) for kind in FORMATS.values() if kind.stand_in == name)
    return next((other for other in others if other.matches(parts)), None) or from_marker(marker)


def dense_weight(name: str, parts: dict[str, Entry]) -> Entry:
    """The weight of any layer of an open source, decoded if it is one that passes through."""
    if MARKER not in parts:
        return parts["weight"]
    layer, stored = LayerTensors(name, parts), format_of(parts)
    return layer.entry(stored.decode(layer)._replace(was=stored))
