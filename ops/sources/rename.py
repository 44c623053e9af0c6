"""Give a source ComfyUI's names before it is quantized.

ComfyUI renames, fuses and splits weights while it loads a foreign model, and drops their scales without a word.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ..errors import REDOWNLOAD, Note, W6A8Error, errors_at
from ..families.naming import Change, Naming, Rule
from ..families.table import FAMILIES, identify
from ..formats import Entry, Spec, dense_weight
from .base import Source

_PREFIXES = ("", "model.diffusion_model.", "model.")
_USE_COMFY_FILE = "Use the single file made for ComfyUI"


def fuse(pieces: list[Entry]) -> Entry:
    if len(pieces) == 1:
        return pieces[0]
    shapes = [piece.spec.shape for piece in pieces]
    if not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
        raise W6A8Error(f"its pieces, of shapes {shapes}, cannot be joined", REDOWNLOAD)
    rows = [shape[0] for shape in shapes]
    spec = Spec((sum(rows), *shapes[0][1:]), reduce(torch.promote_types, (piece.spec.dtype for piece in pieces)))

    def load(near: torch.device) -> Tensor:
        fused = torch.empty(spec.shape, dtype=spec.dtype, device=near)
        for place, piece in zip(fused.split(rows), pieces, strict=True):
            place.copy_(piece.read(near))
        return fused

    # If the source kept one piece in high precision, it kept the whole.
    origin = pieces[0].origin if all(piece.origin for piece in pieces) else ""
    share = sum(piece.source_bytes for piece in pieces) / max(spec.nbytes, 1)
    was = max(pieces, key=lambda piece: piece.weight_only).was
    return Entry(spec, load, origin, was, packed_share=share)


def _change(entry: Entry, change: Change | None) -> Entry:
    if change is None:
        return entry
    try:
        shape = change(torch.empty(entry.spec.shape, device="meta")).shape
    except (RuntimeError, IndexError):
        raise W6A8Error(f"its shape {entry.spec.shape} is not that of such a layer", REDOWNLOAD) from None
    return entry.then(lambda tensor: change(tensor).contiguous(), Spec(tuple(shape), entry.spec.dtype))


def _readings(name: str) -> Iterator[tuple[str, str, str]]:
    """Each way to read a name as a rule's stem, a block number and the rest, longest stem first."""
    parts = name.split(".")
    block = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
    for end in range(len(parts), -1, -1):
        rest = ".".join(["", *parts[end:]])
        yield ".".join(parts[:end]), "", rest
        if block < end:
            yield ".".join([*parts[:block], "#", *parts[block + 1 : end]]), parts[block], rest


class _Renamer:
    def __init__(self, source: Source, naming: Naming, prefix: str) -> None:
        self.source, self.naming, self.prefix = source, naming, prefix
        self.rules: dict[str, list[Rule]] = {}
        names = {name.removeprefix(prefix) for name in source.tensors if name.startswith(prefix)}
        for rule in naming.rules(names):
            for old in rule.old:
                self.rules.setdefault(old, []).append(rule)

    def moves(self, name: str) -> Iterator[tuple[str, list[str], Change | None]]:
        """What the tensor becomes: each new name, the old names that it is made from, and the change."""
        if name.startswith(self.prefix):
            for stem, block, rest in _readings(name.removeprefix(self.prefix)):
                for rule in self.rules.get(stem, ()):
                    new, *old = (
                        self.prefix + (x.replace("#", block) + rest).lstrip(".") for x in (rule.new, *rule.old)
                    )
                    yield new, old, rule.change
                if stem in self.rules:
                    return
            if self.naming.complete:
                raise W6A8Error(
                    f"it has {self.naming.name} names, but ComfyUI has no place for {name}", _USE_COMFY_FILE
                )
        yield name, [name], None

    def settle_stored(self) -> None:
        """A packed layer moves whole, or is decoded where its rows are joined, split or reordered."""
        source, layers, stored, decoded = self.source, self.source.by_layer(), {}, 0
        for layer, held in source.stored.items():
            (new, old, change), *others = self.moves(f"{layer}.weight")
            if len(old) == 1 and change is None and not others:
                stored[new.removesuffix(".weight")] = held
                continue
            source.unpack_layer(layer, layers[layer], dense_weight(layer, layers[layer]))
            decoded += 1
        source.stored = stored
        if decoded:
            source.notes.append(
                Note(
                    f"{decoded} of the packed layers must be joined or reordered for ComfyUI, so they are quantized"
                    " again: slightly worse, and larger if they had 4 bits."
                )
            )

    def run(self) -> None:
        self.settle_stored()
        tensors, renamed = self.source.tensors, replace(self.source, tensors={})
        for name in tensors:
            for new, old, change in self.moves(name):
                with errors_at(None, name.rpartition(".")[0]):
                    if absent := next((piece for piece in old if piece not in tensors), None):
                        raise W6A8Error(f"{absent}, which is joined with it, is missing", REDOWNLOAD)
                    if name == old[0]:
                        renamed.add(new, _change(fuse([tensors[piece] for piece in old]), change))
        self.source.tensors = renamed.tensors
        self.source.notes.append(Note(f"It has {self.naming.name} names, which become ComfyUI's.", is_warning=False))


def foreign_naming(source: Source) -> tuple[Naming, str] | None:
    """The naming of the source and its prefix, unless it is ComfyUI's."""
    for naming in (naming for family in FAMILIES for naming in family.namings):
        for prefix in _PREFIXES if naming.prefixed else ("",):
            if all(prefix + name in source.tensors for name in naming.signature.split()):
                return naming, prefix
    return None


def to_comfy(source: Source) -> None:
    if found := foreign_naming(source):
        _Renamer(source, *found).run()
    elif any(file.name.startswith("diffusion_pytorch_model") for file in source.files) and not identify(source.tensors):
        source.notes.append(Note("This diffusers model keeps its names. Check first that ComfyUI loads it as it is."))
