"""Which packed layers of a source stay as they are. Files and loaded models follow the same rules."""

from __future__ import annotations

from collections.abc import Mapping

from ..files import record
from ..formats import AUTO, INT8, TARGETS, W4A4, W4A8, W6A8, Format
from ..layer_kinds import is_vocabulary
from .base import Source

_BITS = {W4A8: 4, W4A4: 4, "nvfp4": 4, W6A8: 6}  # ComfyUI's other formats have 8


def bits(name: str) -> int:
    return _BITS.get(name, 8)


def is_finished(formats: Mapping[str, Format], ours: bool, target: str) -> bool:
    """Whether its maker's choice stands, of the layers to leave and of the formats of the rest.

    That holds for what this pack made, for any 6-bit model, and for one that is as narrow as `target` asks.
    """
    return any(
        ours
        or stored.name == W6A8
        or (
            target != AUTO
            and stored.name in (INT8, W4A8)
            and stored.rotation
            and bits(stored.name) <= bits(TARGETS[target])
        )
        for layer, stored in formats.items()
        if ours or not is_vocabulary(layer)
    )


def was_left_unquantized(source: Source) -> bool:
    """Whether it is a file that this pack made under a budget that had room for every layer as it was."""
    return bool(source.files) and record.KEY in source.metadata and not (source.stored or source.requantized)


def passes_through(layer: str, stored: Format, finished: bool, target: str) -> bool:
    """More bits cannot bring back what was lost, so a layer is quantized again only to get fewer."""
    if is_vocabulary(layer):  # it would get 8
        return True
    too_wide = target != AUTO and bits(stored.name) > bits(TARGETS[target])
    return not too_wide and (finished or bits(stored.name) <= 6)
