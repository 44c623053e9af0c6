"""Check a quantized file from any converter: checksums, structure, values, and the distance from its source."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from ..errors import REDOWNLOAD, W6A8Error, counted, errors_at
from ..families.policy import unloadable
from ..files import integrity, record, safetensors_io
from ..files.integrity import file_state
from ..formats import INT8, MARKER, W4A8, Entry, OwnFormat, dense_weight
from ..reports.results import Verified
from ..sources import Source, open_source, rename
from ..sources.embeddings import has_stray_head, loaded_name
from ..sources.packings import role
from ..sources.side_files import refuse_stand_ins
from .pipeline import Progress

# Relative L2. Sound layers have 0.02 to 0.03 at 6 bits, and twice as much for each bit less. A misread packing gives 1.
MAX_ERROR = 0.08
_MAX_ERROR_BY_BITS = {5: 0.14, 4: 0.25, 3: 0.45}
_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "model.", "net.")
_SHOWN = 5
_CHECKSUM_SHARE = 0.1  # of the time


def _values(source: Source) -> dict[str, Entry]:
    """Every tensor, with each packed layer as one dense weight."""
    values: dict[str, Entry] = {}
    for layer, parts in source.by_layer().items():
        if MARKER in parts:
            bias = {"bias": parts["bias"]} if "bias" in parts else {}
            parts = {"weight": dense_weight(layer, parts)} | bias
        values |= {f"{layer}.{part}" if layer else part: entry for part, entry in parts.items()}
    # Flux files call the weight of a norm its scale, and ComfyUI takes both.
    return {re.sub(r"_norm\.scale$", "_norm.weight", loaded_name(name)): entry for name, entry in values.items()}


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
    return math.sqrt(missed / whole) if whole else float(missed > 0)


def _check_bytes(path: Path, advance: Callable[[int], None]) -> record.Record | None:
    """Before anything is decoded, so that damage is called by its name. Shards and GGUF have no record."""
    refuse_stand_ins(path)
    if not safetensors_io.is_safetensors(path):
        return None
    header = safetensors_io.read_header(path)
    end = max((offset + spec.nbytes for spec, offset in header.tensors.values()), default=0)
    if end and (extra := path.stat().st_size - end):
        raise W6A8Error(f"it has {counted(extra, 'byte')} after its last tensor, which safetensors forbids", REDOWNLOAD)
    return integrity.require_sound([path], advance, afresh=True)


def _check_structure(file: Source) -> list[str]:
    """Returns the packed layers."""
    layers = [layer for layer in file.stored if f"{layer}.{MARKER}" in file.tensors]
    known = any(isinstance(file.stored[layer].format, OwnFormat) for layer in layers)
    if not known and record.KEY not in file.metadata:  # a large budget leaves every layer as it is
        problem = "it has no W6A8 layer, and none in W4A8 or INT8 convrot"
        raise W6A8Error(problem, "Give --verify the converted file, and its source before that")
    if found := rename.foreign_naming(file):
        problem = f"it has {found[0].name} names, so stock ComfyUI drops its scales or does not recognise it"
        raise W6A8Error(problem, "Give it to this converter as a source, which renames it")
    if "lm_head" in layers and has_stray_head(file):
        problem = "stock ComfyUI renames its weight and drops its scales"
        raise W6A8Error(problem, "Give it to this converter as a source, which renames it", layer="lm_head")
    for layer in layers:
        narrowed = file.tensors[f"{layer}.weight"].spec.shape != file.stored[layer].shape
        if narrowed and "config" not in file.metadata and (reason := unloadable(layer)):  # a config overrides shapes
            raise W6A8Error(f"it must not be packed: {reason}", "Convert the original model again", layer=layer)
    return layers


def _check_complete(held: dict[str, Entry], original: dict[str, Entry], layers: list[str]) -> list[str]:
    if absent := next((layer for layer in layers if loaded_name(f"{layer}.weight") not in original), None):
        raise W6A8Error("the source has no such layer", "Give the model that this file was made from", layer=absent)
    roles = set(map(role, held))
    lost = [name for name in original if name not in held]
    # A converter may leave out a whole VAE or decoder, but not one of a block's tensors.
    if needed := next((name for name in lost if role(name) in roles), None):
        raise W6A8Error(f"it lacks the source's {needed}", REDOWNLOAD)
    return [f"It leaves out {len(lost)} of the source's tensors, such as {lost[0]}."] if lost else []


def _unchecked(made: record.Record | None, compared: bool) -> list[str]:
    if made:
        return []
    if compared:
        return ["It has no checksums, so damage that leaves a tensor close to the source's could not be found."]
    return [
        "It has no checksums, so its values could not be checked: zeroed or changed weights look like any others. "
        "Give its source before --verify to compare with that."
    ]


def _verify(path: Path, source: Path | None, progress: Progress) -> Verified:
    state, size, done = file_state(path), path.stat().st_size, 0

    def advance(nbytes: float) -> None:
        nonlocal done
        done += round(nbytes)
        progress(done, size)

    made = _check_bytes(path, lambda nbytes: advance(nbytes * _CHECKSUM_SHARE))
    file = open_source(path, rename=False, target=INT8.option)  # the widest, so that every packed layer stays as it is
    file.states[path] = state
    layers, held = _check_structure(file), _values(file)
    if origin := open_source(source) if source else None:
        integrity.require_sound(origin.files)
    original = _aligned(_values(origin), held) if origin else {}
    notes = (_check_complete(held, original, layers) if origin else []) + _unchecked(made, bool(origin))
    if file.mislabelled:
        notes.append(
            f"It has {counted(file.mislabelled, 'layer')} of another width under the label {W4A8.name}, which ComfyUI "
            "0.38 and later refuse without this pack. Give the file to this converter as a source, which corrects "
            "the labels."
        )
    share, errors, far = (size - done) / max(sum(entry.spec.nbytes for entry in held.values()), 1), {}, {}
    for name, entry in held.items():
        layer, _, part = name.rpartition(".")
        stored = file.stored[layer].format if layer in file.stored and part == "weight" else None
        tensor = entry.read()  # which checks that what is stored is finite
        if stored and not tensor.abs().max().isfinite():
            raise W6A8Error("its weight decodes to NaN or infinite values", REDOWNLOAD, layer=layer)
        if name in original and tensor.is_floating_point():
            shape = original[name].spec.shape
            if stored and stored.padding and len(shape) == tensor.dim():
                tensor = tensor[tuple(map(slice, shape))]  # without its padding
            if tensor.shape != shape:
                problem = f"its {part} has shape {tuple(tensor.shape)}, and {shape} in the source"
                raise W6A8Error(problem, "Give the model that this file was made from", layer=layer)
            error = _distance(tensor, original[name].read())
            if stored and layer in layers:
                errors[layer] = error
            if error > (_MAX_ERROR_BY_BITS.get(stored.bits, MAX_ERROR) if stored else MAX_ERROR):
                far[name] = error
        advance(entry.spec.nbytes * share)
    for opened in filter(None, (file, origin)):
        opened.require_unchanged()
    if far:
        worst = sorted(far, key=far.__getitem__, reverse=True)[:_SHOWN]
        distances = ", ".join(f"{name} by {far[name]:.0%}" for name in worst)
        raise W6A8Error(
            f"it has {counted(len(far), 'tensor')} far from {source}: {distances}",
            "Convert it again, or check that this is the model it was made from",
        )
    formats = Counter(file.stored[layer].format.label for layer in layers)
    return Verified(str(source) if source else None, str(path), formats, errors, notes, made)


def verify(path: Path, source: Path | None = None, progress: Progress = lambda done, total: None) -> Verified:
    """Raises a `W6A8Error` for the first fault."""
    with errors_at(path):
        return _verify(path, source, progress)
