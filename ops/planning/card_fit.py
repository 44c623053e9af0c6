"""The budget `auto`: the least error that stays on a card, beside the working memory."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..formats import AUTO, INT8
from ..sources.base import Source
from .options import Options
from .plan import Plan
from .planner import before_budget, make_plan, size_range
from .working_memory import Need

RESERVED = 700 << 20  # the most that ComfyUI leaves to other programs by default
IN_USE = 800_000_000  # assumed for the desktop and CUDA. The free memory would give another model at every start
LORA_SHARE = 0.04  # of the weights: a LoRA of rank 40 on every layer of a 6-bit Flux, or of rank 50 on Wan
_LEAST_WORKING = round(0.8 * 2**30)  # ComfyUI never plans with less
_IN_CHECKPOINT = "model.diffusion_model."
_HALVINGS = 10


class Room(NamedTuple):
    memory: int  # all of the card's
    need: Need
    reserved: int = RESERVED

    @property
    def others(self) -> int:
        return self.reserved + IN_USE

    def working(self, fused: bool = True) -> int:
        return max(self.need.fused if fused else self.need.unfused, _LEAST_WORKING)

    def weights(self, fused: bool = True) -> int:
        return max(round((self.memory - self.others - self.working(fused)) / (1 + LORA_SHARE)), 0)


class Fit(NamedTuple):
    room: Room
    budget: int | None  # None: no budget helps, so the model gets what it would get without one
    fits: bool
    finished: bool = False  # it is quantized already


def resident_names(names: Collection[str]) -> Collection[str]:
    """What is on the card during a step. A checkpoint's text encoders and VAE run at other times."""
    return [name for name in names if name.startswith(_IN_CHECKPOINT)] or names


def resident_bytes(source: Source, plan: Plan) -> int:
    specs = plan.specs(source)
    return sum(specs[name].nbytes for name in resident_names(specs))


def _resident_with(source: Source, options: Options, budget: int | None = None, target: str = AUTO) -> int:
    return resident_bytes(source, make_plan(source, replace(options, budget=budget, format=target, calibration=())))


def _is_checkpoint(source: Source) -> bool:
    return len({name.startswith(_IN_CHECKPOINT) for name, entry in source.tensors.items() if entry.spec.nbytes}) > 1


def _checkpoint_budget(source: Source, options: Options, least: int, most: int, weights: int) -> int | None:
    """A budget counts the whole file, so search for the largest one whose diffusion model fits."""
    if _resident_with(source, options, least) > weights:
        return None
    if _resident_with(source, options, most) <= weights:
        return most
    for _ in range(_HALVINGS):
        middle = (least + most) // 2
        least, most = (middle, most) if _resident_with(source, options, middle) <= weights else (least, middle)
    return least


def choose(sources: Sequence[Source], options: Options, room: Room, overhead: int = 0) -> Fit:
    """For networks that share one budget. `overhead` is what the budget counts beside their plans."""
    replace(options, budget=1)  # refuses options that cannot go with a budget
    plans = [make_plan(source, before_budget(source, options)) for source in sources]
    if not any(plan.conversions() for plan in plans):
        return Fit(room, None, sum(map(resident_bytes, sources, plans)) <= room.weights(), finished=True)

    # Past the size of INT8, whole blocks may stay unquantized, and those are not fused.
    int8 = sum(_resident_with(source, options, target=INT8.option) for source in sources)
    weights = min(room.weights(), max(int8, room.weights(fused=False)))
    least, most = (overhead + sum(ends) for ends in zip(*(size_range(s, options) for s in sources), strict=True))
    if len(sources) == 1 and _is_checkpoint(sources[0]):
        budget = _checkpoint_budget(sources[0], options, least, most, weights)
    else:
        budget = min(weights, most) if least <= weights else None
    return Fit(room, budget, budget is not None)
