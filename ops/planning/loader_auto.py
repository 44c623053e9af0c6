"""What the format `auto` means in a loader: whatever is best for this file on this card.

It depends on the file's header and on the card's total memory alone, so it is the same at every start.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..formats import AUTO, INT8, TARGETS, Dense
from ..layer_kinds import is_vocabulary
from ..sources.base import Source
from .card_fit import Room, resident_bytes, resident_names
from .options import Options
from .plan import LayerPlan
from .planner import make_plan


class Stored(enum.Enum):
    """How most of a network's weights are stored."""

    FINISHED = enum.auto()  # by this pack, or in 6 bits or fewer
    INT8 = enum.auto()
    OTHER_8_BITS = enum.auto()  # FP8, and what ComfyUI cannot load as it is
    OTHER = enum.auto()  # 16 bits or more, GGUF, and other packings that ComfyUI cannot load


class Choice(NamedTuple):
    options: Options
    found: Stored
    is_encoder: bool = False
    room: Room | None = None  # where the card decided
    int8_bytes: int = 0  # on the card, where it decided

    @property
    def fits_as_int8(self) -> bool:
        return self.room is None or self.int8_bytes <= self.room.weights()

    @property
    def converts(self) -> bool:
        """Whether most of its weights get another format."""
        return self.found is Stored.OTHER or self.options.format != AUTO or not self.fits_as_int8


def _stored_as(source: Source, layer: str) -> Stored:
    held, weight = source.stored.get(layer), source.tensors[f"{layer}.weight"]
    stored = held.format if held else weight.was if weight.as_stored else None
    if stored is None or isinstance(stored, Dense):
        return Stored.OTHER_8_BITS if source.bits_of(weight) == 8 else Stored.OTHER
    if stored.bits <= TARGETS[AUTO].bits:
        return Stored.FINISHED
    return Stored.INT8 if isinstance(stored, INT8) else Stored.OTHER_8_BITS


def _mostly(source: Source, layers: Sequence[LayerPlan]) -> Stored:
    """By the layers that are quantized, or that would be. An embedding is often stored unlike the rest."""
    weights: Counter[Stored] = Counter()
    for planned in layers:
        kind = _stored_as(source, planned.name)
        if (planned.format or kind is not Stored.OTHER) and not is_vocabulary(planned.name):
            weights[kind] += math.prod(planned.shape)
    return max(weights, key=weights.__getitem__, default=Stored.OTHER)


def _leaving(source: Source, options: Options, layers: Sequence[LayerPlan]) -> Options:
    """Only a layer that ComfyUI cannot load as it is stored is then quantized."""
    weights = {planned.name: source.tensors[f"{planned.name}.weight"] for planned in layers}
    loadable = {layer for layer, weight in weights.items() if weight.as_stored or not weight.origin}
    return replace(options, untouched=options.untouched | loadable)


def _is_left_to_the_pack(options: Options) -> bool:
    return options.format == AUTO and options.budget is None


def for_encoder(source: Source, options: Options) -> Choice | None:
    """For a text encoder or a VAE, which run too briefly to gain from quantizing 8 bits again."""
    if not _is_left_to_the_pack(options):
        return None
    if source.finished or source.record:
        return Choice(options, Stored.FINISHED, is_encoder=True)
    layers = make_plan(source, options).layers
    if (found := _mostly(source, layers)) is not Stored.OTHER:
        options = _leaving(source, options, layers)
    if found is Stored.OTHER_8_BITS and make_plan(source, options).conversions():
        options = replace(options, format=INT8.option)
    return Choice(options, found, is_encoder=True)


def for_model(source: Source, options: Options, room_on_card: Callable[[], Room | None]) -> Choice | None:
    """For a diffusion model or a checkpoint. Like `for_encoder`, it gives None where the user has chosen."""
    if not _is_left_to_the_pack(options):
        return None
    if source.finished or source.record:
        return Choice(options, Stored.FINISHED)

    layers, resident = make_plan(source, options).layers, set(resident_names(source.tensors))
    model = [planned for planned in layers if f"{planned.name}.weight" in resident]
    encoders = [planned for planned in layers if f"{planned.name}.weight" not in resident]
    if _mostly(source, encoders) is not Stored.OTHER:
        options = _leaving(source, options, encoders)

    found = _mostly(source, model)
    if found is Stored.FINISHED:
        return Choice(_leaving(source, options, model), found)
    if found is Stored.OTHER:
        return Choice(options, found)
    as_int8 = _leaving(source, options, model) if found is Stored.INT8 else replace(options, format=INT8.option)
    choice = Choice(as_int8, found, False, room_on_card(), resident_bytes(source, make_plan(source, as_int8)))
    return choice if choice.fits_as_int8 else choice._replace(options=options)
