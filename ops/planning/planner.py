"""Make a plan: from shapes alone, unless there are calibration statistics to check and to weigh layers with."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from ..errors import W6A8Error
from ..formats import INT8, W6A8, Format
from ..quantize.quantizer import rotation_for
from ..sources.base import Source
from .budget_plan import fit_budget, size_limits
from .options import Options
from .plan import LayerPlan, Plan
from .policy import Policy
from .recordings import attach_recordings


def _plan_layer(layer: str, source: Source, policy: Policy, options: Options, finished: bool) -> LayerPlan:
    if stored := source.stored.get(layer):
        return LayerPlan(layer, stored.shape, None, f"already {stored.format}")
    entry = source.tensors[f"{layer}.weight"]
    shape = entry.spec.shape
    included = bool(options.include and re.search(options.include, layer))
    if reason := policy.forbids(layer, shape[1]) or (None if entry.linear else "not a Linear layer"):
        return LayerPlan(layer, shape, None, reason)
    if options.keep and re.search(options.keep, layer):
        return LayerPlan(layer, shape, None, "matches the keep pattern")
    if not included and (reason := policy.keeps(layer, shape[0])):
        return LayerPlan(layer, shape, None, reason)
    if finished and not (included or entry.origin):
        return LayerPlan(layer, shape, None, "left unquantized by the source")
    rotation = rotation_for(shape[1]) or 0
    if finished and entry.origin == INT8 and not included:
        return LayerPlan(layer, shape, Format(INT8, 0, rotation), f"already {INT8}")
    if options.portable and rotation != 256:
        return LayerPlan(layer, shape, Format(INT8, 0, rotation), "stock ComfyUI is slow on 6 bits at this width")
    reason = "matches the include pattern" if included else "Linear in a block"
    return LayerPlan(layer, shape, Format(W6A8, options.group_size, rotation), reason)


def _notes(layer_plans: list[LayerPlan], families: list[str], options: Options) -> list[str]:
    notes = [
        f"The {name} pattern {pattern!r} matches no layer."
        for name, pattern in (("keep", options.keep), ("include", options.include))
        if pattern and not any(re.search(pattern, planned.name) for planned in layer_plans)
    ]
    if narrow := sum(bool(f.format and f.format.name == W6A8 and f.format.rotation != 256) for f in layer_plans):
        notes.append(f"{narrow} layers are slow in ComfyUI without this pack. The portable option stores them as INT8.")
    # ComfyUI looks for markers in a T5 only when it has the XXL size.
    small_t5 = (
        families == ["T5/UMT5"]
        and max(planned.shape[0] for planned in layer_plans if ".block." in planned.name) < 10240
    )
    if small_t5 or families == ["CLIP"]:
        notes.append("Stock loaders do not notice quantization in this encoder. Load it with the W6A8 loader.")
    return notes


def make_plan(source: Source, options: Options, tick: Callable[[], None] | None = None) -> Plan:
    """`tick` is called now and then while weights are read, and may raise to cancel."""
    layers = [
        layer
        for layer, parts in source.by_layer().items()
        if layer in source.stored
        or (layer and "weight" in parts and len(parts["weight"].spec.shape) == 2 and parts["weight"].spec.nbytes)
    ]
    policy = Policy(list(source.tensors), layers)
    # Whoever made a 6-bit model chose which layers to leave, and that choice stands.
    finished = any(stored.format.name == W6A8 for stored in source.stored.values())
    finished = finished or any(entry.patched for entry in source.tensors.values())
    layer_plans = [_plan_layer(layer, source, policy, options, finished) for layer in layers]
    if not source.stored and not any(planned.format for planned in layer_plans):
        raise W6A8Error(
            "it has no layer to quantize",
            "Give a diffusion model or a text encoder, or change the keep and include patterns",
            file=source.name,
        )
    families = list(dict.fromkeys(family.name for family in policy.families.values()))
    plan = Plan(layer_plans, families, list(source.notes), calibrating=bool(options.calibration))
    if options.calibration:
        attach_recordings(plan, source, options)
    if options.budget is not None:
        plan = fit_budget(plan, source, options, options.budget, tick)
    plan.notes += _notes(plan.layers, families, options)
    return plan


def size_range(source: Source, options: Options) -> tuple[int, int]:
    """The smallest budget that can be met, and the one past which nothing improves."""
    return size_limits(make_plan(source, replace(options, budget=None, calibration=())), source, options)
