"""Make a plan: from shapes alone, unless there are calibration statistics to check."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace

from ..errors import Note, W6A8Error, counted
from ..families.policy import Policy
from ..files.record import Record
from ..formats import AUTO, INT8, TARGETS, W4A8, Dense, Entry, OwnFormat
from ..layer_kinds import is_bank, is_embedding, is_vocabulary
from ..quantize.quantizer import rotation_for
from ..sources.base import Source
from ..sources.finished import is_finished, was_left_unquantized
from ..sources.model_kinds import ModelKind
from .budget_plan import fit_budget, size_limits
from .options import Options
from .patterns import pattern_notes
from .plan import LayerPlan, Plan
from .recordings import attach_recordings
from .stock_loaders import Misread, misread_networks


def _is_layer(layer: str, parts: dict[str, Entry]) -> bool:
    if not (layer and "weight" in parts and parts["weight"].spec.nbytes):
        return False
    return len(parts["weight"].spec.shape) in ((2, 3) if is_bank(layer) else (2,))


def _usual_format(layer: str, options: Options) -> tuple[type[OwnFormat], str]:
    if is_vocabulary(layer):  # ComfyUI looks up rows in no format with fewer bits
        return INT8, "token embedding" if is_embedding(layer) else "language model head"
    return TARGETS[options.format], "bank of experts" if is_bank(layer) else "Linear in a block"


def _plan_layer(layer: str, source: Source, policy: Policy, options: Options, finished: bool) -> LayerPlan:
    if stored := source.stored.get(layer):
        return LayerPlan(layer, stored.shape, None, f"already {stored.format}")
    entry = source.tensors[f"{layer}.weight"]
    shape = entry.spec.shape
    included = bool(options.include and re.search(options.include, layer))
    if reason := policy.forbids(layer, shape[-1]) or (None if entry.linear else "not a Linear layer"):
        return LayerPlan(layer, shape, None, reason)
    if options.keep and re.search(options.keep, layer):
        return LayerPlan(layer, shape, None, "matches the keep pattern")
    if not included and (reason := policy.keeps(layer, shape[-2])):
        return LayerPlan(layer, shape, None, reason)
    if layer in options.untouched and not included:
        return LayerPlan(layer, shape, None, "loaded as it is")
    if finished and not (included or entry.origin):
        return LayerPlan(layer, shape, None, "left unquantized by the source")
    if entry.patched and isinstance(entry.was, OwnFormat):  # only on its own levels does a small change survive
        return LayerPlan(layer, shape, entry.was, f"already {entry.was.name}")

    rotation = rotation_for(shape[-1]) or 0
    kind, reason = _usual_format(layer, options)
    least_bits = 0
    if included:
        reason = "matches the include pattern"
    elif why_wide := policy.needs_8_bits(layer):
        kind, reason, least_bits = INT8, why_wide, INT8.bits
    elif finished and options.format == AUTO and isinstance(entry.was, INT8):
        kind, reason = INT8, f"already {INT8.name}"
    chosen = kind.usual(rotation, options.group_size)
    if options.portable and chosen.is_slow_in_stock:
        chosen, reason = INT8.usual(rotation), "stock ComfyUI is slow on fewer bits at this width"
    if entry.as_stored and entry.was and entry.was.is_own and entry.was.bits <= chosen.bits:
        return LayerPlan(layer, shape, None, f"already {entry.was}")
    return LayerPlan(layer, shape, replace(chosen, weight_only=entry.weight_only), reason, least_bits=least_bits)


def _precision(source: Source) -> str:
    """The format that most of the source's weights have."""
    weights: Counter[str] = Counter()
    for name, entry in source.tensors.items():
        if stored := source.stored.get(name.removesuffix(".weight")):
            weights[stored.format.name] += math.prod(stored.shape)
        else:
            weights[entry.origin or Dense.of(entry.spec.dtype).name] += math.prod(entry.spec.shape)
    return weights.most_common(1)[0][0]


def _provenance(source: Source, options: Options) -> Record:
    earlier = source.record or Record()
    still_calibrated = any(layer in earlier.output_errors for layer in source.stored)
    return Record(
        source=source.file_name,
        source_precision=_precision(source),
        source_bytes=sum(entry.source_bytes for entry in source.tensors.values()),
        merged_patches=earlier.merged_patches + source.merged_patches,
        options=options.recorded(),
        device=options.work_device().type,
        calibration=list(earlier.calibration) if still_calibrated else [],
    )


def _requantizing_note(count: int, origin: str, bits: float, new_bits: int) -> Note:
    start = f"{counted(count, 'layer')} {'is' if count == 1 else 'are'} {origin} already"
    if bits < new_bits:
        change = f"At {new_bits} bits the weights become larger and slightly worse"
        smaller = f", and the format {W4A8.option} one of about their size" if bits < 5 else ""
        return Note(f"{start}. {change}; the BF16 original gives a better file{smaller}.")
    if bits < new_bits + 1:
        text = f"{start}. The weights become no smaller, and slightly worse; the BF16 original gives a better file."
        return Note(text, is_warning=bits < 8)  # INT8 runs faster than any other 8 bits
    text = f"{start}. That error adds to that of {new_bits} bits; the BF16 original gives a slightly better file."
    return Note(text, is_warning=False)


def _notes(plan: Plan, source: Source, options: Options, misread: list[Misread]) -> list[Note]:
    origins = Counter(source.tensors[name].origin for name in plan.conversions())
    notes = [
        _requantizing_note(origins[origin], origin, bits, TARGETS[options.format].bits)
        for origin, bits in source.origin_bits.items()
        if origins[origin]
    ]
    notes += map(Note, pattern_notes(plan, source, options))
    if narrow := sum(chosen.is_slow_in_stock and chosen.loads_in_stock for _, chosen in plan.conversions().values()):
        slow = f"Without this pack, ComfyUI is slow on {counted(narrow, 'layer')}"
        notes.append(Note(f"{slow}. The portable option stores such layers as INT8.", is_warning=False))
    converted = plan.conversions()
    stacks = (name for name, entry in plan.inputs(source).items() if entry.origin and len(entry.spec.shape) == 3)
    if widened := sum("experts" in name and name not in converted for name in stacks):
        banks = counted(widened, "stacked bank")
        notes.append(Note(f"The result has {banks} of experts in BF16, which is larger than in the source."))
    if misread:
        part = "this VAE" if misread[0].kind is ModelKind.TRANSFORMER_VAE else "its text encoder"
        notes.append(
            Note(f"Stock loaders do not notice quantization in {part}. Load it with the W6A8 loader.", is_warning=False)
        )
    return notes


def make_plan(source: Source, options: Options) -> Plan:
    layers = [layer for layer, parts in source.by_layer().items() if layer in source.stored or _is_layer(layer, parts)]
    policy = Policy(list(source.tensors), layers)
    # What a budget left as it was stays so, until a format or another budget is asked for.
    unquantized = was_left_unquantized(source) and options.format == AUTO and options.budget is None
    finished = (
        source.finished
        or unquantized
        or is_finished({layer: stored.format for layer, stored in source.stored.items()}, False, options.format)
        or any(entry.patched for entry in source.tensors.values())
    )
    layer_plans = [_plan_layer(layer, source, policy, options, finished) for layer in layers]
    if not (source.is_quantized or source.finished or unquantized or any(planned.format for planned in layer_plans)):
        raise W6A8Error(
            "it has no layer to quantize",
            "Give a diffusion model or a text encoder, or change the keep and include patterns",
            file=source.name,
        )
    families = list(dict.fromkeys(family.name for family in policy.families.values()))
    plan = Plan(layer_plans, families, list(source.notes), calibration_files=len(options.calibration))
    plan.provenance = _provenance(source, options)
    if options.calibration:
        attach_recordings(plan, source, options)
    if options.budget is not None:
        plan = fit_budget(plan, source, options, options.budget)
    if not any(planned.calibrated for planned in plan.layers):  # the record must not say that it is
        plan.provenance = _provenance(source, options)
    if unquantized and source.record and not plan.conversions():  # that budget still chose its formats
        plan.provenance = replace(plan.provenance, options=source.record.options)
    misread = misread_networks(source, plan.formats(source))
    plan.needs_pack = bool(misread)
    plan.notes += _notes(plan, source, options, misread)
    return plan


def before_budget(source: Source, options: Options) -> Options:
    """The options whose plan quantizes the layers that a budget may choose for."""
    target = TARGETS[AUTO].option if options.format == AUTO and was_left_unquantized(source) else options.format
    return replace(options, budget=None, calibration=(), format=target)


def size_range(source: Source, options: Options) -> tuple[int, int]:
    """The smallest budget that can be met, and the one past which nothing improves."""
    plan = make_plan(source, before_budget(source, options))
    return size_limits(plan, source, options)
