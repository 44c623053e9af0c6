"""Rewrite a plan so that its file fits a budget. `budget` does the choosing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..errors import Note
from ..sizes import BitsPerWeight, Budget, human_size
from ..sources.base import Source
from . import budget, importance
from .options import Options
from .plan import LayerPlan, Plan
from .recordings import Hessians

_SAMPLE_ROWS = 512  # of a weight, to tell how exposed its layer is


def _candidates(
    plan: Plan, source: Source, options: Options, tick: Callable[[], None] | None = None
) -> dict[str, budget.Candidates]:
    by_layer, depths, hessians = {}, importance.depths(planned.name for planned in plan.layers), Hessians()
    for name, (planned, chosen) in plan.conversions().items():
        entry, exposed = source.tensors[name], budget.Exposure()
        if planned.recording:
            device = options.work_device()
            rows = entry.read()[:: -(-planned.shape[0] // _SAMPLE_ROWS)].to(device, torch.float32)
            exposed = budget.exposure(rows, hessians.read(planned.recording, device), chosen.rotation)
        choices = budget.candidates(
            planned.name, planned.shape, entry, chosen, options.portable, exposed, depths.get(planned.name),
            options.in_loader,
        )  # fmt: skip
        by_layer[planned.name] = [one for one in choices if not one.format or one.format.bits >= planned.least_bits]
        if tick:
            tick()
    return by_layer


def _with_choices(plan: Plan, names: Sequence[str], choices: Sequence[budget.Choice]) -> Plan:
    formats = {name: choice.format for name, choice in zip(names, choices, strict=True)}

    def rewritten(planned: LayerPlan) -> LayerPlan:
        if (chosen := formats[planned.name]) is None:
            return LayerPlan(planned.name, planned.shape, None, "the budget has room for it")
        return replace(planned, format=chosen, reason="chosen for the budget")

    return replace(plan, layers=[rewritten(layer) if layer.name in formats else layer for layer in plan.layers])


def size_limits(plan: Plan, source: Source, options: Options) -> tuple[int, int]:
    """The smallest budget that can be met, and the one past which nothing improves. No weight is read."""
    plan = replace(plan, layers=[replace(planned, recording=None) for planned in plan.layers])
    by_layer = _candidates(plan, source, options)
    ends = [_with_choices(plan, list(by_layer), [choices[end] for choices in by_layer.values()]) for end in (0, -1)]
    return ends[0].file_size(source), ends[1].file_size(source)


def count_weights(sources: Iterable[Source]) -> int:
    """Of the unquantized model: a packed layer counts by its shape, and its scales do not count."""
    count = 0
    for source in sources:
        count += sum(math.prod(stored.shape) for stored in source.stored.values())
        for name, entry in source.tensors.items():
            layer, _, part = name.rpartition(".")
            if layer not in source.stored or part == "bias":
                count += math.prod(entry.spec.shape)
    return count


def budget_bytes(asked: Budget, sources: Iterable[Source]) -> int:
    return asked.nbytes(count_weights(sources)) if isinstance(asked, BitsPerWeight) else asked


def fit_budget(plan: Plan, source: Source, options: Options, asked: Budget, tick: Callable[[], None] | None) -> Plan:
    limit = budget_bytes(asked, [source])
    if limit < (smallest := size_limits(plan, source, options)[0]):
        raise budget.too_small(asked, smallest, count_weights([source])).at(source.name)
    by_layer = _candidates(plan, source, options, tick)
    plan_of = partial(_with_choices, replace(plan, budget=limit), list(by_layer))
    plan = plan_of(budget.fit(list(by_layer.values()), limit, lambda choices: plan_of(choices).file_size(source)))
    if (size := plan.file_size(source)) < budget.WELL_USED * limit:
        why = "no better format fits in the rest" if plan.conversions() else "every layer is at its best"
        why = why if by_layer else "it is quantized already, and only the original model can gain from more"
        plan.notes.append(Note(f"It takes {human_size(size)} of the {human_size(limit)} budget: {why}."))
    return plan
