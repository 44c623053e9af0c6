"""Check a W6A8 file from any converter: its structure, its values, and how far it is from its source."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..errors import W6A8Error
from ..formats import MARKER, REDOWNLOAD, W4A8, W6A8
from ..planning.policy import unloadable
from ..sources import Entry, Source, markers, open_source, rename
from ..sources.base import STAMP
from ..sources.packings import role
from .pipeline import Progress

# Relative L2. Sound layers have about 0.02 to 0.03 at 6 bits and 0.1 at 4; a misread packing gives 1 or more.
MAX_ERROR = 0.08
MAX_ERROR_4_BITS = 0.25
_FOUR_BITS = (W4A8, markers.W4A4, "nvfp4")
_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "model.", "net.")
_SHOWN = 5


@dataclass
class Verdict:
    six_bit_layers: int
    errors: dict[str, float] = field(default_factory=dict)  # of each 6-bit layer against the source
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        text = f"{self.six_bit_layers} W6A8 layers, sound structure, finite values"
        if not self.errors:
            return text
        worst = max(self.errors, key=self.errors.__getitem__)
        mean = sum(self.errors.values()) / len(self.errors)
        return f"{text}; error against the source: mean {mean:.2%}, worst {self.errors[worst]:.2%} ({worst})"


def _values(source: Source) -> dict[str, Entry]:
    """Every tensor, with each packed layer as one dense weight."""
    values: dict[str, Entry] = {}
    for layer, parts in source.by_layer().items():
        if MARKER in parts:
            bias = {"bias": parts["bias"]} if "bias" in parts else {}
            parts = {"weight": markers.dense_weight(layer, parts)} | bias
        values |= {f"{layer}.{part}" if layer else part: entry for part, entry in parts.items()}
    # Flux files call the weight of a norm its scale, and ComfyUI takes both.
    return {re.sub(r"_norm\.scale$", "_norm.weight", name): entry for name, entry in values.items()}


def _aligned(original: dict[str, Entry], held: dict[str, Entry]) -> dict[str, Entry]:
    """The source's tensors under the file's prefix. Converters add and remove one."""
    options = (
        {new + name.removeprefix(old): entry for name, entry in original.items() if name.startswith(old)}
        for old in _PREFIXES
        for new in _PREFIXES
    )
    return max(options, key=lambda option: len(option.keys() & held.keys()))


def _distance(tensor: Tensor, original: Tensor) -> float:
    missed = whole = 0.0
    for piece, wanted in zip(tensor.reshape(-1).split(1 << 20), original.reshape(-1).split(1 << 20), strict=True):
        missed += float((piece.double() - wanted.double()).nan_to_num(0).square().sum())
        whole += float(wanted.double().nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(missed / whole) if whole else float(missed > 1e-12)


def _check_structure(file: Source) -> list[str]:
    layers = [layer for layer, stored in file.stored.items() if stored.format.name == W6A8]
    if not layers and STAMP not in file.metadata:  # a budget may have chosen other formats throughout
        raise W6A8Error("it has no W6A8 layer", "Give --verify the converted file, and its source before that")
    if found := rename.foreign_naming(file):
        problem = f"it has {found[0].name} names, so stock ComfyUI drops its scales or does not recognise it"
        raise W6A8Error(problem, "Give it to this converter as a source, which renames it")
    for layer in layers:
        if "config" not in file.metadata and (reason := unloadable(layer)):  # a config overrides what shapes say
            raise W6A8Error(f"it must not be packed: {reason}", "Convert the original model again", layer=layer)
    return layers


def _check_complete(held: dict[str, Entry], original: dict[str, Entry], layers: list[str]) -> list[str]:
    if absent := next((layer for layer in layers if f"{layer}.weight" not in original), None):
        raise W6A8Error("the source has no such layer", "Give the model that this file was made from", layer=absent)
    roles = set(map(role, held))
    lost = [name for name in original if name not in held]
    # A converter may leave out a whole VAE or decoder, but not one of a block's tensors.
    if needed := next((name for name in lost if role(name) in roles), None):
        raise W6A8Error(f"it lacks the source's {needed}", REDOWNLOAD)
    return [f"It leaves out {len(lost)} of the source's tensors, such as {lost[0]}."] if lost else []


def _verify(path: Path, source: Path | None, progress: Progress) -> Verdict:
    file = open_source(path, rename=False)
    layers = _check_structure(file)
    verdict, held = Verdict(len(layers)), _values(file)
    original = _aligned(_values(open_source(source)), held) if source else {}
    if source:
        verdict.notes = _check_complete(held, original, layers)
    done, total, far = 0, sum(entry.spec.nbytes for entry in held.values()), {}
    for name, entry in held.items():
        layer, _, part = name.rpartition(".")
        stored = file.stored[layer].format.name if layer in file.stored and part == "weight" else ""
        tensor = entry.read()  # which checks that what is stored is finite
        if stored and not tensor.abs().max().isfinite():
            raise W6A8Error("its weight decodes to NaN or infinite values", REDOWNLOAD, layer=layer)
        if name in original and tensor.is_floating_point():
            shape = original[name].spec.shape
            if stored in ("nvfp4", "mxfp8") and len(shape) == tensor.dim():
                tensor = tensor[tuple(map(slice, shape))]  # without its padding
            if tensor.shape != shape:
                problem = f"its {part} has shape {tuple(tensor.shape)}, and {shape} in the source"
                raise W6A8Error(problem, "Give the model that this file was made from", layer=layer)
            error = _distance(tensor, original[name].read())
            if stored == W6A8:
                verdict.errors[layer] = error
            if error > (MAX_ERROR_4_BITS if stored in _FOUR_BITS else MAX_ERROR):
                far[name] = error
        done += entry.spec.nbytes
        progress(done, total)
    if far:
        worst = sorted(far, key=far.__getitem__, reverse=True)[:_SHOWN]
        raise W6A8Error(
            f"{len(far)} tensors are far from {source}: {', '.join(f'{name} by {far[name]:.0%}' for name in worst)}",
            "Convert it again, or check that this is the model it was made from",
        )
    return verdict


def verify(path: Path, source: Path | None = None, progress: Progress = lambda done, total: None) -> Verdict:
    """Raises a `W6A8Error` for the first fault."""
    try:
        return _verify(path, source, progress)
    except W6A8Error as error:
        raise error.at(path) from None
