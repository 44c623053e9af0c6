"""The plan: for each layer, its format and the reason. It is plain data, made from shapes alone."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import torch

from .errors import W6A8Error
from .formats import INT8, W6A8, Format, Spec
from .policy import Policy
from .quantizer import GROUP_SIZES, resolve_effort, rotation_for
from .sources.base import Source


@dataclass(frozen=True)
class Options:
    group_size: int = 16
    effort: str = "auto"
    device: str = "auto"
    keep: str = ""
    include: str = ""
    portable: bool = False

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


@dataclass
class Plan:
    fates: list[Fate]
    families: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def conversions(self) -> dict[str, tuple[Fate, Format]]:
        """The layers to quantize, by the name of their weight."""
        return {f"{fate.layer}.weight": (fate, fate.format) for fate in self.fates if fate.format}

    def specs(self, source: Source) -> dict[str, Spec]:
        """Every tensor of the result."""
        specs = {name: entry.spec for name, entry in source.tensors.items()}
        for fate, chosen in self.conversions().values():
            specs |= {f"{fate.layer}.{name}": spec for name, spec in chosen.specs(*fate.shape).items()}
        return specs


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


def make_plan(source: Source, options: Options) -> Plan:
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
    return Plan(fates, families, source.notes + _notes(fates, families, options))
