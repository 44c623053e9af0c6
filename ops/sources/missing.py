"""Refuse a model that lacks a tensor. ComfyUI would raise on it, or run with whatever was in memory in its place."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator

from ..errors import W6A8Error
from ..families.family import Family
from ..families.table import identify
from .base import Source

_REMEDY = "Download a complete copy of the model, or convert its original safetensors file"
# Layers that never have a bias alone, as some activations and tied heads do.
_WEIGHTED = re.compile(
    r"(^|\.)(\w*(conv|proj|linear|patch_embed)\w*|(img|txt)_in\w*|x_embedder|cond_encoder|(in|out)_layers\.\d)$"
)
_IN_BLOCK = re.compile(r"(\D*?(?:blocks?|layers))\.(\d{1,4})\.(.+)")
_STAGES = ("up_blocks", "down_blocks")  # of a VAE, each of another width
_PARAMETER = re.compile(r"(^|\.)(weight|bias|scale|modulation|scale_shift_table)$")  # not the parts of a packing
_FEWEST_WITNESSES = 3  # blocks, to tell what another should hold


def _lone_biases(source: Source) -> Iterator[str]:
    """GGUF holds at most four dimensions, so its converters leave out the weight of a 3-D convolution."""
    for layer, parts in source.by_layer().items():
        is_lone = parts.keys() == {"bias"} and _WEIGHTED.search(layer)
        if is_lone and sum(name.startswith(f"{layer}.") for name in source.tensors) == 1:  # weight norm nests it
            yield f"it has {layer}.bias but lacks {layer}.weight"


def _lost_keys(source: Source) -> Iterator[str]:
    """A model with no to_k anywhere was built without one."""
    if not any(name.endswith(".to_k.weight") for name in source.tensors):
        return
    for name in source.tensors:
        attention = name.removesuffix(".to_q.weight")
        if f"{attention}.to_v.weight" in source.tensors and f"{attention}.to_k.weight" not in source.tensors:
            yield f"it lacks {attention}.to_k.weight, though it has to_q and to_v"


def _needed(names: Collection[str], prefix: str, family: Family) -> Iterator[str]:
    needs = family.needs.split()
    absent = [name for name in needs if name not in names]
    if len(absent) < len(needs) / 2:  # one that lacks most is of another family, made of the same blocks
        yield from (f"it lacks {prefix}{name}, which every {family.name} model has" for name in absent)


def _stacks(names: Collection[str]) -> dict[str, dict[int, set[str]]]:
    """The parameters of each block, by the name of its stack and its number."""
    stacks: dict[str, dict[int, set[str]]] = {}
    for name in filter(_PARAMETER.search, names):
        if (match := _IN_BLOCK.fullmatch(name)) and not match[1].endswith(_STAGES):
            stacks.setdefault(match[1], {}).setdefault(int(match[2]), set()).add(match[3])
    return stacks


def _gaps(stack: str, blocks: dict[int, set[str]], first: int) -> Iterator[str]:
    """Blocks before `first` may lack what the others have."""
    holders = Counter(name for names in blocks.values() for name in names)
    is_uniform = set(holders.values()) == {len(blocks)} and any("." in name for name in holders)
    skipped = sorted(set(range(max(blocks))) - blocks.keys())
    if is_uniform and len(blocks) >= _FEWEST_WITNESSES and 0 < len(skipped) < len(blocks):
        yield f"it lacks all of {stack}.{skipped[0]}, though it has later blocks"
    if len(blocks) <= _FEWEST_WITNESSES:
        return
    for number, names in blocks.items():
        # A last block may drop what nothing reads, and a block with layers of its own is of another kind.
        if first <= number < max(blocks) and all(holders[name] > 1 for name in names):
            for name in sorted(holders.keys() - names):
                if holders[name] == len(blocks) - 1:
                    yield f"it lacks {stack}.{number}.{name}, which all of its other blocks have"


def _problems(source: Source) -> Iterator[str]:
    """Blocks are compared only in a known family, and the first only where the family lists what it needs."""
    for prefix, family in identify(source.tensors).items():
        names = {name.removeprefix(prefix) for name in source.tensors if name.startswith(prefix)}
        yield from _needed(names, prefix, family)
        for stack, blocks in sorted(_stacks(names).items()):
            yield from _gaps(prefix + stack, blocks, first=0 if family.needs else 1)
    yield from _lone_biases(source)
    yield from _lost_keys(source)


def require_complete(source: Source) -> None:
    if problem := next(_problems(source), None):
        raise W6A8Error(problem, _REMEDY)
