"""The plan: for each layer, its format and the reason. It is plain data.

It is made from shapes alone, unless there are calibration statistics to check and to weigh layers with.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from . import budget, hessian, importance, tensorfile
from .calibration import CalibrationFile, Statistics, probe
from .errors import W6A8Error
from .formats import INT8, W6A8, Format, Spec
from .policy import Policy
from .quantizer import GROUP_SIZES, resolve_effort, rotation_for
from .sizes import human_size
from .sources.base import Source

_STAMP_BYTES = 256  # room in a budget for what the writer adds to the header
_SAMPLE_ROWS = 512  # of a weight, to tell how exposed its layer is


@dataclass(frozen=True)
class Options:
    group_size: int = 16
    effort: str = "auto"
    device: str = "auto"
    keep: str = ""
    include: str = ""
    portable: bool = False
    budget: int | None = None  # the most bytes that the file may have. It overrides `group_size`
    calibration: tuple[CalibrationFile, ...] = ()  # one for each network that was recorded

    def __post_init__(self) -> None:
        if self.group_size not in GROUP_SIZES:
            raise W6A8Error(f"the pack does not write group size {self.group_size}", "Use 16, 32 or 64")
        resolve_effort(self.effort, torch.device("cpu"))
        for name, pattern in (("keep", self.keep), ("include", self.include)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise W6A8Error(
                    f"the {name} pattern {pattern!r} is not a regular expression ({error})",
                    r"Write .* for any text and \. for a dot",
                ) from None

    def work_device(self) -> torch.device:
        if self.device == "auto":
            return (
                torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
            )
        try:
            return torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise W6A8Error(f"torch cannot use device {self.device!r} ({reason})", "Use auto, cpu or cuda") from None


@dataclass(frozen=True)
class Fate:
    layer: str
    shape: tuple[int, ...]
    format: Format | None  # None: the layer is copied as it is
    reason: str
    calibrated: bool = False


@dataclass
class Plan:
    fates: list[Fate]
    families: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    budget: int | None = None
    calibrating: bool = False
    hessians: dict[str, Callable[[torch.device], Tensor]] = field(default_factory=dict)  # of the calibrated layers

    def conversions(self) -> dict[str, tuple[Fate, Format]]:
        """The layers to quantize, by the name of their weight."""
        return {f"{fate.layer}.weight": (fate, fate.format) for fate in self.fates if fate.format}

    def specs(self, source: Source) -> dict[str, Spec]:
        """Every tensor of the result."""
        specs = {name: entry.spec for name, entry in source.tensors.items()}
        for fate, chosen in self.conversions().values():
            specs |= {f"{fate.layer}.{name}": spec for name, spec in chosen.specs(*fate.shape).items()}
        return specs

    def file_size(self, source: Source) -> int:
        """The most that the result takes as a file."""
        return tensorfile.file_size(self.specs(source), source.metadata) + _STAMP_BYTES


def _fate(layer: str, source: Source, policy: Policy, options: Options, finished: bool) -> Fate:
    if stored := source.stored.get(layer):
        return Fate(layer, stored.shape, None, f"already {stored.format}")
    entry = source.tensors[f"{layer}.weight"]
    shape = entry.spec.shape
    included = bool(options.include and re.search(options.include, layer))
    if reason := policy.forbids(layer, shape[1]) or (None if entry.linear else "not a Linear layer"):
        return Fate(layer, shape, None, reason)
    if options.keep and re.search(options.keep, layer):
        return Fate(layer, shape, None, "matches the keep pattern")
    if not included and (reason := policy.keeps(layer, shape[0])):
        return Fate(layer, shape, None, reason)
    if finished and not (included or entry.origin):
        return Fate(layer, shape, None, "left unquantized by the source")
    rotation = rotation_for(shape[1]) or 0
    if finished and entry.origin == INT8 and not included:
        return Fate(layer, shape, Format(INT8, 0, rotation), f"already {INT8}")
    if options.portable and rotation != 256:
        return Fate(layer, shape, Format(INT8, 0, rotation), "stock ComfyUI is slow on 6 bits at this width")
    reason = "matches the include pattern" if included else "Linear in a block"
    return Fate(layer, shape, Format(W6A8, options.group_size, rotation), reason)


def _notes(fates: list[Fate], families: list[str], options: Options) -> list[str]:
    notes = [
        f"The {name} pattern {pattern!r} matches no layer."
        for name, pattern in (("keep", options.keep), ("include", options.include))
        if pattern and not any(re.search(pattern, fate.layer) for fate in fates)
    ]
    if narrow := sum(bool(f.format and f.format.name == W6A8 and f.format.rotation != 256) for f in fates):
        notes.append(f"{narrow} layers are slow in ComfyUI without this pack. The portable option stores them as INT8.")
    # ComfyUI looks for markers in a T5 only when it has the XXL size.
    small_t5 = families == ["T5/UMT5"] and max(fate.shape[0] for fate in fates if ".block." in fate.layer) < 10240
    if small_t5 or families == ["CLIP"]:
        notes.append("Stock loaders do not notice quantization in this encoder. Load it with the W6A8 loader.")
    return notes


def _recordings(plan: Plan, source: Source, options: Options) -> dict[str, tuple[Statistics, str]]:
    """For each recorded layer, the file and its name there. At least one file must be of this model."""

    def probe_of(layer: str) -> Tensor | None:
        return None if layer in source.stored else probe(source.tensors[f"{layer}.weight"].read())

    found: dict[str, tuple[Statistics, str]] = {}
    refusals = []
    for recorded in [Statistics(Path(file.path)) for file in options.calibration]:
        try:
            names = recorded.match({fate.layer: fate.shape for fate in plan.fates}, probe_of)
        except W6A8Error as error:
            refusals.append(error)
            continue
        found |= {layer: (recorded, name) for layer, name in names.items()}
    if not found:
        raise W6A8Error(f"it does not fit {refusals[0].file}: {refusals[0].problem}", refusals[0].remedy).at(
            source.name
        )
    plan.notes += [f"{error.file} is not used, because {error.problem}." for error in refusals]
    return found


def _calibrate(plan: Plan, source: Source, options: Options) -> None:
    found, plain = _recordings(plan, source, options), 0
    for index, fate in enumerate(plan.fates):
        if not fate.format:
            continue
        recorded, name = found.get(fate.layer, (None, ""))
        rows = recorded.rows[name] if recorded else 0
        if source.tensors[f"{fate.layer}.weight"].patched:
            why = "it was 6-bit already"  # only stochastic rounding keeps a small change to such a weight
        elif not recorded or rows < hessian.MIN_ROWS:
            why = f"too little data ({rows} of {hessian.MIN_ROWS} rows)"
        else:
            plan.fates[index] = replace(fate, calibrated=True)
            plan.hessians[fate.layer] = partial(recorded.hessian, name)
            continue
        plan.fates[index] = replace(fate, reason=f"{fate.reason}; plain search, {why}")
        plain += 1
    if plain:
        plan.notes.append(f"{plain} layers get the plain search, for lack of calibration data. More runs add data.")
    if not plan.conversions():
        plan.notes.append("The calibration is not used: the model is quantized already. Give the original one.")


def _menus(
    plan: Plan, source: Source, options: Options, tick: Callable[[], None] | None = None
) -> dict[str, budget.Menu]:
    menus, depths = {}, importance.depths(fate.layer for fate in plan.fates)
    for name, (fate, chosen) in plan.conversions().items():
        entry, exposed = source.tensors[name], budget.Exposure()
        if fate.calibrated:
            device = options.work_device()
            rows = entry.read()[:: -(-fate.shape[0] // _SAMPLE_ROWS)].to(device, torch.float32)
            exposed = budget.exposure(rows, plan.hessians[fate.layer](device), chosen.rotation)
        original = entry.spec.nbytes
        menus[fate.layer] = budget.menu(
            fate.layer, fate.shape, original, chosen.rotation, options.portable, exposed, depths.get(fate.layer)
        )
        if tick:
            tick()
    return menus


def _with_choices(plan: Plan, layers: Sequence[str], choices: Sequence[budget.Choice]) -> Plan:
    formats = {layer: choice.format for layer, choice in zip(layers, choices, strict=True)}

    def rewritten(fate: Fate) -> Fate:
        if (chosen := formats[fate.layer]) is None:
            return Fate(fate.layer, fate.shape, None, "the budget has room for it")
        return replace(fate, format=chosen, reason="".join(["chosen for the budget", *fate.reason.partition(";")[1:]]))

    return replace(plan, fates=[rewritten(fate) if fate.layer in formats else fate for fate in plan.fates])


def size_range(source: Source, options: Options) -> tuple[int, int]:
    """The smallest budget that can be met, and the one past which nothing improves."""
    plan = make_plan(source, replace(options, budget=None, calibration=()))
    menus = _menus(plan, source, options)
    ends = [_with_choices(plan, list(menus), [menu[end] for menu in menus.values()]) for end in (0, -1)]
    return ends[0].file_size(source), ends[1].file_size(source)


def _fit_budget(plan: Plan, source: Source, options: Options, limit: int, tick: Callable[[], None] | None) -> Plan:
    if limit < (smallest := size_range(source, options)[0]):  # before any weight is read
        raise budget.too_small(limit, smallest).at(source.name)
    menus = _menus(plan, source, options, tick)
    planned = partial(_with_choices, replace(plan, budget=limit), list(menus))
    plan = planned(budget.fit(list(menus.values()), limit, lambda choices: planned(choices).file_size(source)))
    if (size := plan.file_size(source)) < budget.WELL_USED * limit:
        why = "no better format fits in the rest" if plan.conversions() else "every layer is at its best"
        why = why if menus else "it is quantized already, and only the original model can gain from more"
        plan.notes.append(f"It takes {human_size(size)} of the {human_size(limit)} budget: {why}.")
    return plan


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
    fates = [_fate(layer, source, policy, options, finished) for layer in layers]
    if not source.stored and not any(fate.format for fate in fates):
        raise W6A8Error(
            "it has no layer to quantize",
            "Give a diffusion model or a text encoder, or change the keep and include patterns",
            file=source.name,
        )
    families = list(dict.fromkeys(family.name for family in policy.families.values()))
    plan = Plan(fates, families, list(source.notes), calibrating=bool(options.calibration))
    if options.calibration:
        _calibrate(plan, source, options)
    if options.budget is not None:
        plan = _fit_budget(plan, source, options, options.budget, tick)
    plan.notes += _notes(plan.fates, families, options)
    return plan
