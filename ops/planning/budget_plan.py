"""Rewrite a plan so that its file fits a budget. `budget` does the choosing."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from ..errors import Note, counted
from ..formats import INT8
from ..layer_kinds import is_vocabulary
from ..sizes import BitsPerWeight, Budget, human_size
from ..sources.base import Source
from . import budget
from .importance import FRAGILE_BITS, importances, is_fragile
from .options import Options
from .plan import LayerPlan, Plan
from .stock_loaders import budget_formats

ByLayer = dict[str, budget.Candidates]


def _candidates(plan: Plan, source: Source, options: Options) -> ByLayer:
    by_layer, importance = {}, importances(plan.layers)
    for name, (planned, usual) in plan.conversions().items():
        offered = budget_formats(usual.option, options.in_loader and not options.portable)
        kinds = [INT8] if is_vocabulary(planned.name) else [kind for kind in offered if kind.bits >= planned.least_bits]
        by_layer[planned.name] = budget.candidates(
            planned.shape, source.tensors[name], usual, kinds, options.portable, importance[planned.name]
        )
    return by_layer


def _is_wide(choice: budget.Choice) -> bool:
    return choice.format is None or choice.format.bits >= FRAGILE_BITS


def _sparing(fragile: Collection[str], by_layer: ByLayer, fits: Callable[[Sequence[budget.Choice]], bool]) -> ByLayer:
    """The fragile layers get their bits first. If there are too few for that, no other layer gets any to spare."""
    wide = by_layer | {layer: list(filter(_is_wide, by_layer[layer])) or by_layer[layer] for layer in fragile}
    if fits([choices[0] for choices in wide.values()]):
        return wide
    return {
        layer: choices[: choices.index(wide[layer][0]) + 1] if layer in fragile else choices[:1]
        for layer, choices in by_layer.items()
    }


def _with_choices(plan: Plan, names: Sequence[str], choices: Sequence[budget.Choice]) -> Plan:
    formats = {name: choice.format for name, choice in zip(names, choices, strict=True)}

    def rewritten(planned: LayerPlan) -> LayerPlan:
        if (chosen := formats[planned.name]) is None:
            return LayerPlan(planned.name, planned.shape, None, "the budget has room for it")
        return replace(planned, format=chosen, reason="chosen for the budget")

    return replace(plan, layers=[rewritten(layer) if layer.name in formats else layer for layer in plan.layers])


def size_limits(plan: Plan, source: Source, options: Options) -> tuple[int, int]:
    """The smallest budget that can be met, and the one past which nothing improves."""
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


def fit_budget(plan: Plan, source: Source, options: Options, asked: Budget) -> Plan:
    limit, by_layer = budget_bytes(asked, [source]), _candidates(plan, source, options)
    plan_of = partial(_with_choices, replace(plan, budget=limit), list(by_layer))

    def file_size(choices: Sequence[budget.Choice]) -> int:
        return plan_of(choices).file_size(source)

    if limit < (smallest := file_size([choices[0] for choices in by_layer.values()])):
        raise budget.too_small(asked, smallest, count_weights([source])).at(source.name)

    unmeasured = (planned.name for planned, _ in plan.conversions().values() if not planned.sensitivity)
    fragile = set(filter(is_fragile, unmeasured))
    spared = _sparing(fragile, by_layer, lambda choices: file_size(choices) <= limit)
    chosen = budget.fit(list(spared.values()), limit, file_size)
    plan = plan_of(chosen)

    taken = dict(zip(by_layer, chosen, strict=True))
    if narrow := sum(not _is_wide(taken[layer]) and _is_wide(by_layer[layer][-1]) for layer in fragile):
        layers = counted(narrow, "sensitive layer")
        plan.notes.append(Note(f"The budget leaves {layers} under {FRAGILE_BITS} bits. A larger one is safer."))
    if (size := plan.file_size(source)) < budget.WELL_USED * limit:
        why = "no better format fits in the rest" if plan.conversions() else "every layer is at its best"
        why = why if by_layer else "it is quantized already, and only the original model can gain from more"
        plan.notes.append(Note(f"It takes {human_size(size)} of the {human_size(limit)} budget: {why}."))
    return plan
