"""What fits a card, in which format and at what error, and what to do with a model on it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import counted
from ..formats import INT8, TARGETS
from ..planning.card_fit import Fit, Room, resident_bytes, resident_names
from ..planning.loader_auto import Choice, Stored
from ..planning.options import Options
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..planning.working_memory import Need
from ..sizes import human_size
from ..sources.base import Source
from .format_comparison import RIVALS
from .report import columns

USUAL_ERRORS = {"FP8": 0.0265, "GGUF Q6_K": 0.0177}  # of other formats, on normally distributed weights
_CARDS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 80, 96)  # GiB
MOVED_IN = "part of it is moved in at every step, which is slower"
_CALIBRATE_MODEL = "give Quantize Model the original, a CLIP and a latent"


@dataclass(frozen=True)
class FitRow:
    format: str
    bytes: int
    error: float | None  # the usual one of the format: no weight is read
    fits: bool


@dataclass(frozen=True)
class CardReport:
    memory: int
    purpose: str
    working_memory: int
    room: int
    text: str
    formats: list[FitRow]
    plan: FitRow


@dataclass(frozen=True)
class SmallestCard:
    memory: int | None  # None where no card holds it
    purpose: str  # what it leaves working memory for


def smallest_card(size: int, need: Need, fused: bool = True) -> SmallestCard:
    """Of those that are sold, for weights of `size` bytes."""
    fitting = (card << 30 for card in _CARDS if size <= Room(card << 30, need).weights(fused))
    return SmallestCard(next(fitting, None), need.purpose)


def card_size(memory: int) -> str:
    """As cards are sold."""
    return f"{round(memory / 2**30, 1):g} GB"


def about_room(room: Room) -> str:
    return (
        f"This {card_size(room.memory)} card has room for {human_size(room.weights())} of weights, beside "
        f"{human_size(room.working())} of working memory for {room.need.purpose}."
    )


def about_misfit(fit: Fit) -> str:
    """Empty if it fits."""
    if fit.fits:
        return ""
    if fit.finished:
        return f"It is quantized already and does not fit, so {MOVED_IN}. Give the original model to make it smaller."
    return f"Not even 4 bits fit, so it gets 6 bits, and {MOVED_IN}. A smaller output size leaves more room."


def _why(choice: Choice) -> str:
    if choice.found is Stored.FINISHED:
        return "it is made by this pack, or has 6 bits or fewer"
    if choice.found is Stored.OTHER:
        return "it has 16 bits or more, or a packing such as GGUF that the INT8 kernels cannot run"
    if choice.is_encoder:
        return "ComfyUI cannot load these 8 bits as they are" if choice.converts else "it has 8 bits, and runs briefly"

    size, faster = human_size(choice.int8_bytes), "" if choice.found is Stored.INT8 else "INT8 runs faster, and "
    if choice.room is None:
        return f"{faster}there is no GPU to fit"
    card = f"this {card_size(choice.room.memory)} card"
    if choice.fits_as_int8:
        return f"{faster}at {size} it stays on {card}"
    room = f"{card} has room for {human_size(choice.room.weights())} beside {choice.room.need.purpose}"
    return f"as INT8 it takes {size}, and {room}. For INT8 all the same, set format to {INT8.option}"


def about_choice(choice: Choice) -> str:
    """What a loader's `auto` does, and why."""
    what = f"Quantized to {TARGETS[choice.options.format].option.upper()}" if choice.converts else "Loaded as it is"
    return f"{what}, because {_why(choice)}."


def expected_error(plan: Plan) -> float:
    """The mean weight error of the layers that could be quantized, as `report.mean_error` will measure it."""
    formats = [(chosen, math.prod(planned.shape)) for planned, chosen in plan.conversions().values()]
    total = sum((chosen.typical_error or 0) * size for chosen, size in formats)
    return total / max(sum(size for _, size in formats), 1)


def size_at(source: Source, plan: Plan, bits: float) -> int:
    """On the card, with `bits` a weight in the layers that `plan` quantizes."""
    quantized, specs = plan.conversions(), {name: entry.spec for name, entry in source.tensors.items()}
    return round(
        sum(math.prod(specs[n].shape) * bits / 8 if n in quantized else specs[n].nbytes for n in resident_names(specs))
    )


def _row(name: str, size: int, error: float | None, room: Room, fused: bool = True) -> FitRow:
    return FitRow(name, size, error, size <= room.weights(fused))


def _formats(source: Source, options: Options, room: Room) -> list[FitRow]:
    plain = replace(options, budget=None, calibration=())
    plans = {name.upper(): make_plan(source, replace(plain, format=name)) for name in TARGETS if name != "auto"}
    six_bit = plans["W6A8"]
    if source.stored or not six_bit.conversions():
        return []
    dense = resident_bytes(source, replace(six_bit, layers=[]))
    rows = [_row("Unquantized", dense, 0.0, room, fused=False)]
    for name, error in USUAL_ERRORS.items():
        rows.append(_row(f"{name}, to compare", size_at(source, six_bit, RIVALS[name].bits), error, room, fused=False))
    rows += [_row(name, resident_bytes(source, plan), expected_error(plan), room) for name, plan in plans.items()]
    return sorted(rows, key=lambda row: -row.bytes)


def describe(source: Source, plan: Plan, options: Options, room: Room) -> CardReport:
    counts = Counter(chosen.label for _, chosen in plan.conversions().values())
    name = ", ".join(f"{count} {label}" for label, count in counts.most_common())
    planned = _row(name, resident_bytes(source, plan), expected_error(plan) if counts else None, room)
    formats = _formats(source, options, room)
    return CardReport(
        room.memory, room.need.purpose, room.working(), room.weights(), about_room(room), formats, planned
    )


def as_text(card: CardReport) -> str:
    cells = [
        (row.format, human_size(row.bytes), f"{row.error:.2%}", "yes" if row.fits else "no") for row in card.formats
    ]
    table = [columns([("Format", "In memory", "Weight error", "Stays on the card"), *cells])] if cells else []
    plan = card.plan
    verdict = "stays on the card" if plan.fits else f"does not fit, so {MOVED_IN}"
    last = f"As it is, it takes {human_size(plan.bytes)} and {verdict}."
    if plan.error is not None:
        last = (
            f"With these options it takes {human_size(plan.bytes)} and {verdict}. Its layers are {plan.format}, "
            f"with about {plan.error:.1%} weight error: {plan.error / USUAL_ERRORS['FP8']:.1f} times that of FP8."
        )
    return "\n".join([card.text, *table, last])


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
        start = "There is no GPU in use, so quantizing saves memory but not time."
        return f"{start} The model takes {size} in memory.{saving}"
    room, about = facts.room.weights(), about_room(facts.room)
    if facts.size <= facts.room.weights(fused=facts.quantized):
        if not facts.quantized and facts.six_bit_size < facts.size:
            return f"{about} At {size} in memory it fits. W6A8 takes {six}, which leaves room for other models."
        return f"{about} At {size} in memory it fits."
    too_large = f"{about} At {size} in memory it does not fit, so part of it is moved in at every step."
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
        layers = counted(facts.stock_layers, "quantized layer")
        sentences.append(f"ComfyUI's own path runs {layers}: add Apply W6A8 after the loader.")
    if facts.slow and facts.room is not None:
        sentences.append(f"Quantized layers take a slow path on this card ({facts.slow}).")
    if facts.uncalibrated:
        how = "set auto_calibrate to always on Quantize Text Encoder" if facts.is_clip else _CALIBRATE_MODEL
        sentences.append(f"Calibration would lower the error at the same size: {how}.")
    return " ".join(sentences)
