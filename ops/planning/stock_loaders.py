"""What ComfyUI's own loaders open: which formats, from which release, and in which networks.

In some networks they do not look for quantized layers, and those files need guards. Such a loader raises on a
weight that packing has made narrower. An 8-bit one has the right shape, and runs as noise.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..families import minimax_h3
from ..families.table import identify
from ..formats import OWN_FORMATS, Format, OwnFormat
from ..layer_kinds import is_bank, is_vocabulary
from ..sources.base import Source
from ..sources.model_kinds import ModelKind, model_kind

_LOADS_BANKS = (0, 42, 0)  # the first ComfyUI that is known to load the pack's banks of experts

_T5 = r"encoder\.block\.0\.layer\.0\.SelfAttention\.k"
# One layer of each such text encoder. What precedes it is the encoder's prefix.
_TEXT_ENCODERS = (
    r"text_model\.encoder\.layers\.0\.mlp\.fc1",  # CLIP
    _T5,
    r"model\.encoder\.layers\.0\.pre_self_attn_layernorm",  # T5Gemma
    r"model\.encoder\.layers\.0\.mixer\.Wqkv",  # Jina CLIP
    r"encoder\.layer\.0\.attention\.self\.query",  # HunyuanDiT's BERT
)
_SIGNATURE = re.compile(rf"(?<![^.\n])({'|'.join(_TEXT_ENCODERS)})\.weight$", re.MULTILINE)
_XXL_ROWS = 10240  # of a T5's feed-forward layers. ComfyUI does look in a T5 of this size

_NORM = re.compile(r"(norm|\bln_)\w*\.(weight|alpha|gamma|scale)$", re.IGNORECASE)
_BLOCK_NUMBER = re.compile(r"\.\d+\.")


def oldest_comfyui(formats: Mapping[str, Format]) -> str:
    """The first release that loads layers of these formats without the pack. Empty if none is known to."""
    if not all(held.loads_in_stock for held in formats.values()):
        return ""
    needed = [held.oldest_comfyui for held in formats.values()]
    needed += [_LOADS_BANKS for layer, held in formats.items() if is_bank(layer) and held.is_own]
    return ".".join(map(str, max(needed, default=Format.oldest_comfyui)))


def budget_formats(target: str, in_loader: bool) -> tuple[type[OwnFormat], ...]:
    """A file may be shared, so it gets a format that only the pack loads when `target` names it, and not otherwise."""
    return tuple(kind for kind in OWN_FORMATS if kind.loads_in_stock or in_loader or kind.option == target)


class Misread(NamedTuple):
    """A quantized network that a stock loader would take for a plain one."""

    kind: ModelKind
    prefix: str
    formats: dict[str, Format]  # of its quantized layers


def _is_xxl(source: Source, prefix: str) -> bool:
    shapes = (entry.spec.shape for name, entry in source.tensors.items() if name.startswith(f"{prefix}encoder.block."))
    return any(shape and shape[0] >= _XXL_ROWS for shape in shapes)


def _unwatched(source: Source) -> dict[str, ModelKind]:
    """By prefix."""
    if model_kind(source) is ModelKind.TRANSFORMER_VAE:
        is_watched = minimax_h3.VAE in identify(source.tensors).values()
        return {} if is_watched else {"": ModelKind.TRANSFORMER_VAE}

    names, found = "\n".join(source.tensors), {}
    for match in _SIGNATURE.finditer(names):
        prefix = names[names.rfind("\n", 0, match.start()) + 1 : match.start()]
        if not (re.fullmatch(_T5, match[1]) and _is_xxl(source, prefix)):
            found[prefix] = ModelKind.TEXT_ENCODER
    return found


def misread_networks(source: Source, formats: Mapping[str, Format]) -> list[Misread]:
    """`formats` are those of all quantized layers of the result."""
    networks = (
        Misread(kind, prefix, {layer: held for layer, held in formats.items() if layer.startswith(prefix)})
        for prefix, kind in _unwatched(source).items()
    )
    return [network for network in networks if network.formats]


def _raises_unguarded(network: Misread) -> bool:
    """Under dynamic VRAM a narrow weight raises only when it runs, so every run that meets a wide one must meet one."""
    wide = [layer for layer, held in network.formats.items() if held.bits == 8]
    narrow_in_encoder = any(layer not in wide and "encoder." in layer for layer in network.formats)
    return not wide or (narrow_in_encoder and all(map(is_vocabulary, wide)))


def guarded_tensors(source: Source, formats: Mapping[str, Format]) -> list[str]:
    """One norm in each stack of blocks, because a loader may leave out a stack, such as a T5's decoder."""
    by_stack: dict[str, str] = {}
    for network in misread_networks(source, formats):
        if _raises_unguarded(network):
            continue
        for name, entry in source.tensors.items():
            if name.startswith(network.prefix) and len(entry.spec.shape) == 1 and _NORM.search(name):
                stack = _BLOCK_NUMBER.split(name.removeprefix(network.prefix))[0]
                by_stack.setdefault(network.prefix + stack, name)
    return list(by_stack.values())
