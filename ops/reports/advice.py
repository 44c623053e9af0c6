"""What to do with this model on this card, in plain words."""

from __future__ import annotations

from typing import NamedTuple

from ..planning.card_fit import Room
from ..sizes import human_size
from .card_report import about_room

_CALIBRATE_MODEL = "give Quantize Model the original, a CLIP and a latent"


class Situation(NamedTuple):
    room: Room | None  # None without a card
    size: int  # of the model as it is
    six_bit_size: int  # with the usual layers at group 16
    smallest: int  # the least budget that can be met
    quantized: bool  # whether it has packed layers
    uncalibrated: bool  # whether it is known to be quantized without calibration
    stock_layers: int  # packed layers that are not on the pack's kernels
    slow: str  # why the slow reference path runs, if it does
    is_clip: bool = False


def _about_size(facts: Situation) -> str:
    size, six = human_size(facts.size), human_size(facts.six_bit_size)
    if facts.room is None:
        saving = f" W6A8 would bring it to {six}." if facts.six_bit_size < facts.size else ""
        return f"There is no GPU in use, so quantizing saves memory but not time. The model takes {size}.{saving}"
    room, about = facts.room.weights(), about_room(facts.room)
    if facts.size <= facts.room.weights(fused=facts.quantized):
        if not facts.quantized and facts.six_bit_size < facts.size:
            return f"{about} At {size} it fits. W6A8 takes {six}, which leaves room for other models."
        return f"{about} At {size} it fits."
    too_large = f"{about} At {size} it does not fit, so part of it is moved in at every step."
    if facts.quantized:
        return f"{too_large} To avoid that, load the original with the budget auto."
    if facts.six_bit_size <= room:
        return f"{too_large} Quantize it: W6A8 takes {six}, and the budget auto spends the rest on less error."
    if facts.smallest <= room:
        return (
            f"{too_large} W6A8 takes {six}, which is still too much. The budget auto fits, but puts some layers "
            "in 4 bits, with about three times the error."
        )
    return f"{too_large} No format fits. Quantize it all the same: at {six}, there is less to move."


def recommend(facts: Situation) -> str:
    sentences = [_about_size(facts)]
    if facts.stock_layers:
        sentences.append(
            f"{facts.stock_layers} quantized layers run on ComfyUI's own path: add Apply W6A8 after the loader."
        )
    if facts.slow and facts.room is not None:
        sentences.append(f"Quantized layers take a slow path on this card ({facts.slow}).")
    if facts.uncalibrated:
        how = "set auto_calibrate to always on Quantize Text Encoder" if facts.is_clip else _CALIBRATE_MODEL
        sentences.append(f"Calibration would lower the error at the same size: {how}.")
    return " ".join(sentences)
