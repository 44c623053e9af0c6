"""What to do with this model on this card, in plain words."""

from __future__ import annotations

from typing import NamedTuple

from ..sizes import human_size

# A guess at what a picture of about a megapixel needs beside the weights. Video needs more.
WORKING_MEMORY = 2_500_000_000


class Situation(NamedTuple):
    memory: int | None  # of the card; None without one
    size: int  # of the model as it is
    six_bit_size: int  # with the usual layers at group 16
    smallest: int  # the least budget that can be met
    quantized: bool  # whether it has 6-bit layers
    uncalibrated: bool  # whether it is known to be quantized without calibration
    stock_layers: int  # 6-bit layers that are not on the pack's kernels
    slow: str  # why the slow reference path runs, if it does


def _about_size(facts: Situation) -> str:
    size, six = human_size(facts.size), human_size(facts.six_bit_size)
    if facts.memory is None:
        saving = f" W6A8 would bring it to {six}." if facts.six_bit_size < facts.size else ""
        return f"There is no GPU in use, so 6 bits save memory but not time. The model takes {size}.{saving}"
    room = max(facts.memory - WORKING_MEMORY, 0) // 10**8 * 10**8
    budget, about = f"{room / 1e9:g}GB", f"the {room / 1e9:g} GB that this card has beside its working memory"
    if facts.size <= room:
        if facts.six_bit_size < facts.size:
            return f"At {size} it fits {about}. Quantize it to {six} only to make room for other models or for video."
        return f"At {size} it fits {about}."
    too_large = f"At {size} it is larger than {about}, so part of it is moved in at every step."
    if facts.quantized:
        return f"{too_large} To avoid that, quantize the original with a budget of {budget}, if it can be met."
    if facts.six_bit_size <= room:
        return f"{too_large} Quantize it: W6A8 takes {six}, and a budget of {budget} spends the rest on less error."
    if facts.smallest <= room:
        return (
            f"{too_large} W6A8 takes {six}, which is still too much. A budget of {budget} fits, but puts some layers "
            "in 4 bits, with about three times the error."
        )
    return f"{too_large} No format fits. Quantize it all the same: at {six}, there is less to move."


def recommend(facts: Situation) -> str:
    sentences = [_about_size(facts)]
    if facts.stock_layers:
        sentences.append(
            f"{facts.stock_layers} 6-bit layers run on ComfyUI's own path: add Apply W6A8 after the loader."
        )
    if facts.slow and facts.memory is not None:
        sentences.append(f"6-bit layers take the slow reference path on this card ({facts.slow}).")
    if facts.uncalibrated:
        sentences.append("Calibrate (W6A8) with your own prompts would lower the error at the same size.")
    return " ".join(sentences)
