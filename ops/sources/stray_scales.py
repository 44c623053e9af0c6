"""Refuse a tensor that may be a scale or a zero point and that no decoder claims. Without it, the weight is wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator

import torch

from ..errors import USE_ORIGINAL, W6A8Error
from ..formats import Entry
from ..formats.decoding import FP8
from .base import Source
from .decoding import Layer

_CODES = (*FP8, torch.int8, torch.uint8, torch.int16, torch.int32)
_WORD = r"(?:scal(?:es?|ing)|zeros?(?:_?points?)?|zp|offsets?|a(?:bs)?max|codebook)(?:_(?:inv|weight|factor|\d))?"
# The whole last part of a name. Models have parameters such as `logit_scale` and `scale_shift_table`.
_SCALE = re.compile(rf"_?(?:\w*weight_|[qw]_?|(?:de)?quant_|fp8_|inv_)?{_WORD}", re.IGNORECASE)
_UNDER_A_WEIGHT = re.compile(r"(.+?)\.weight\..+")
# Names that point at a layer from outside it.
_ABOUT_A_LAYER = (
    re.compile(r"(.+?)\.\w*quant\w*\..+"),
    re.compile(rf"(.+?)_(?:weight_)?{_WORD}"),
    re.compile(rf"(?:\w+_)?{_WORD}\.(.+?)(?:\.weight)?"),
)
_HARMLESS = ("weight", "bias", "_extra_state")


def _refusal(name: str, layer: str) -> W6A8Error:
    problem = f"{name} may be a scale or a zero point of its weight, in a format that this pack does not read"
    return W6A8Error(problem, USE_ORIGINAL, layer=layer)


def _is_codes(entry: Entry) -> bool:
    return entry.spec.dtype in _CODES and len(entry.spec.shape) > 1


def refuse_beside_fp8(layer: Layer) -> None:
    """For an FP8 weight that has no known scale. A model that was merely cast has its other tensors in FP8 too."""
    weight = layer.parts["weight"]
    for part, entry in layer.parts.items():
        is_wider = _is_codes(weight) and entry.spec.dtype != weight.spec.dtype
        if part not in _HARMLESS and entry.spec.nbytes and (is_wider or _SCALE.fullmatch(part)):
            raise _refusal(f"{layer.name}.{part}", layer.name)


def _owners(source: Source, name: str) -> Iterator[str]:
    """The layers whose weight this tensor may scale, from outside them."""
    if (match := _UNDER_A_WEIGHT.fullmatch(name)) and f"{match[1]}.weight" in source.tensors:
        yield match[1]
    for layer in (match[1] for pattern in _ABOUT_A_LAYER if (match := pattern.fullmatch(name))):
        weight = None if layer in source.stored else source.tensors.get(f"{layer}.weight")
        if weight and _is_codes(weight) and weight.spec.dtype != source.tensors[name].spec.dtype:
            yield layer


def refuse_elsewhere(source: Source) -> None:
    """Call it once the known packings are decoded. It finds scales outside their layer, and codes not called weight."""
    for name in source.tensors:
        if owner := next(_owners(source, name), None):
            raise _refusal(name, owner)
    for layer, parts in source.by_layer().items():
        if layer in source.stored:
            continue
        types = {entry.spec.dtype for entry in parts.values() if _is_codes(entry)}
        for part, entry in parts.items():
            if types - {entry.spec.dtype} and _SCALE.fullmatch(part):
                raise _refusal(f"{layer}.{part}".lstrip("."), layer.removesuffix(".weight"))
