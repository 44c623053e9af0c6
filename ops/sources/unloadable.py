"""Decode the packed layers that would pass through, although ComfyUI cannot load a file that has them packed."""

from __future__ import annotations

import re
from dataclasses import replace

import torch
from torch import Tensor

from ..bounded_json import parse_object
from ..errors import REDOWNLOAD, USE_ORIGINAL, Note, W6A8Error, counted, errors_at
from ..families import policy
from ..families.table import FAMILIES, identify
from ..formats import Entry, Spec, dense_weight
from .base import Source

_SETTINGS = {layer: setting for family in FAMILIES for layer, setting in family.config_overrules.items()}
_UNET_KEYS = re.compile(r"(.*?)(?:input_blocks|middle_block|output_blocks)\.[\d.]+transformer_blocks\.0\.attn2\.to_k")
_UNET_INPUTS = range(12)


def _config_overrules(source: Source, layer: str) -> bool:
    setting = next((setting for end, setting in _SETTINGS.items() if layer.endswith(end)), None)
    if not setting or "config" not in source.metadata:
        return False
    config = parse_object(source.metadata["config"].encode(errors="replace"), "its config", REDOWNLOAD)
    return isinstance(config.get("transformer"), dict) and setting in config["transformer"]


def _columns_are_read(source: Source, layer: str) -> bool:
    """For a layer whose name says so. The policy goes by that alone, but not every model with the name is read so."""
    if unet := _UNET_KEYS.fullmatch(layer):
        keys = (f"{unet[1]}input_blocks.{block}.1.transformer_blocks.0.attn2.to_k" for block in _UNET_INPUTS)
        return layer == next((key for key in keys if f"{key}.weight" in source.tensors), layer)
    for prefix, family in identify(source.tensors).items():
        names = {name.removeprefix(prefix) for name in source.tensors if name.startswith(prefix)}
        if layer.startswith(prefix) and family.columns_unread(layer.removeprefix(prefix), names):
            return False
    return not _config_overrules(source, layer)


def _true_size(used: Tensor, multiple: int) -> int:
    """From whether each row, or each column, holds anything but padding."""
    size = int(used.nonzero().max()) + 1 if used.any() else 0
    if len(used) - size >= multiple:
        raise W6A8Error("it ends in zeros that cannot be told from padding, so its shape is unknown", USE_ORIGINAL)
    return size


def _unpadded(weight: Entry, bias: Entry | None, multiple: int) -> Entry:
    used = weight.read().view(torch.int16) != 0  # a negative weight that was rounded to zero keeps its sign
    n = bias.spec.shape[0] if bias and bias.spec.shape else _true_size(used.any(1), multiple)
    if not len(used) - multiple < n <= len(used):
        raise W6A8Error(f"its bias has {n} values, and its weight {len(used)} rows", REDOWNLOAD)
    k = _true_size(used.any(0), multiple)
    return weight.then(lambda matrix: matrix[:n, :k].contiguous(), Spec((n, k), weight.spec.dtype))


def _replacement(source: Source, layer: str, parts: dict[str, Entry]) -> Entry | None:
    """The dense weight, if the layer cannot stay packed."""
    reason, rows_read, stored = policy.unloadable(layer), policy.rows_are_read(layer), source.stored[layer]
    if reason == policy.SHAPE_IS_READ and not _columns_are_read(source, layer):
        reason = None
    if not (reason or rows_read) or len(stored.shape) != 2:
        return None
    weight = dense_weight(layer, parts)
    if multiple := stored.format.padding:
        weight = _unpadded(weight, parts.get("bias"), multiple)
    seen, true = parts["weight"].spec.shape, weight.spec.shape
    if reason == policy.SHAPE_IS_READ:
        return weight if seen != true else None
    return weight if reason or seen[0] != true[0] else None


def unpack(source: Source) -> None:
    """The source must have ComfyUI's names."""
    rules = policy.Policy(list(source.tensors), [])
    for name, entry in source.tensors.items():
        if entry.as_stored and not rules.may_have_marker(name.removesuffix(".weight")):
            source.tensors[name] = replace(entry, as_stored=None)

    layers, decoded = source.by_layer(), []
    for layer in list(source.stored):
        with errors_at(None, layer):
            weight = _replacement(source, layer, layers[layer])
        if weight:
            source.unpack_layer(layer, layers[layer], weight)
            del source.stored[layer]
            decoded.append(layer)
    if decoded:
        source.notes.append(
            Note(
                f"ComfyUI cannot load the model with {counted(len(decoded), 'layer')} packed, such as {decoded[0]}. "
                "Such layers are decoded."
            )
        )
