"""Which packed layers of a source stay as they are. Files and loaded models follow the same rules."""

from __future__ import annotations

from collections.abc import Mapping

from ..files import record
from ..formats import AUTO, TARGETS, W5A8, W6A8, Format
from ..layer_kinds import is_vocabulary
from .base import Source


def is_finished(formats: Mapping[str, Format], ours: bool, target: str) -> bool:
    """Whether its maker's choice stands, of the layers to leave and of the formats of the rest.

    That holds for what this pack made, for any model of 5 or 6 bits, and for one that is as narrow as `target` asks.
    """
    if ours:
        return bool(formats)
    layers = [stored for layer, stored in formats.items() if not is_vocabulary(layer)]
    as_asked = target != AUTO and any(stored.is_own and stored.bits <= TARGETS[target].bits for stored in layers)
    return as_asked or any(isinstance(stored, W5A8 | W6A8) for stored in layers)


def was_left_unquantized(source: Source) -> bool:
    """Whether it is a file that this pack made under a budget that had room for every layer as it was."""
    return bool(source.files) and record.KEY in source.metadata and not (source.stored or source.origin_bits)


def passes_through(layer: str, stored: Format, finished: bool, target: str) -> bool:
    """More bits cannot bring back what was lost, so a layer is quantized again only to get fewer."""
    if is_vocabulary(layer):  # it would get 8
        return True
    too_wide = target != AUTO and stored.bits > TARGETS[target].bits
    return not too_wide and (finished or stored.bits <= TARGETS[AUTO].bits)
