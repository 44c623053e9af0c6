"""A loaded MODEL or CLIP as a source, with its patches merged."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.lora
import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...ops.files import record
from ...ops.formats import AUTO, MARKER, Entry, Format, Spec, fp8, from_marker, marker_tensor, parse_marker
from ...ops.formats.decoding import DECODED, DENSE, FP8
from ...ops.layer_kinds import is_embedding, is_in_tower
from ...ops.sources import embeddings
from ...ops.sources.base import Source, StoredLayer, group_by_layer
from ...ops.sources.finished import is_finished, passes_through
from ...ops.tensor import layout
from ..layers.base import PackedLayer, is_marked_full_precision
from ..layers.embedding import is_table
from ..layers.kinds import dense_shape, kind_of
from .model_origin import Origin, header_of, narrowest_type, origin_of


def _dense_weight(patcher: Any, key: str, module: Any, near: torch.device) -> Tensor:
    """The weight of a layer, decoded and patched in float32."""
    weight, patches = module.weight.detach(), patcher.patches.get(key, [])
    if not isinstance(weight, QuantizedTensor) and not patches:
        return weight
    weight = weight.to(patcher.load_device).to(torch.float32, copy=True)
    if isinstance(weight, QuantizedTensor):
        weight = weight.dequantize().reshape(dense_shape(module) or ())
    if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
        weight = weight * smoothing.to(weight)
    return comfy.lora.calculate_weight(patches, weight, key)


def _cast(read: Any, dtype: torch.dtype, near: torch.device) -> Tensor:
    return read().to(dtype)


def _stored_format(module: nn.Module, state: dict[str, Tensor], layer: str) -> Format | None:
    if kind_of(module):
        return replace(layout.format_of(module.weight), weight_only=is_marked_full_precision(module))
    marker = state.get(f"{layer}.{MARKER}")
    return None if marker is None else from_marker(parse_marker(marker))


def _as_in_its_file(tensor: Tensor, in_file: Spec | None) -> Entry:
    """A tensor that is not packed. Its spec has the source's precision, whatever type this device computes in."""
    entry = Entry.of(tensor)
    if tensor.dtype in FP8 or (in_file and in_file.dtype in FP8):  # as a file is read: see `widen_fp8`
        return replace(entry, spec=Spec(entry.spec.shape, DECODED), packed_share=1 / DECODED.itemsize)
    if tensor.dtype not in DENSE:
        return entry
    dtype = in_file.dtype if in_file and in_file.dtype in DENSE else narrowest_type(tensor)
    return replace(entry, spec=Spec(entry.spec.shape, dtype))


def _dense_entry(
    patcher: Any, key: str, module: Any, parts: dict[str, Entry], stored: Format | None, stays: bool
) -> Entry:
    """The weight of a layer that is not packed, or cannot stay as it is packed."""
    unpatched = torch.empty(dense_shape(module) or (), device="meta")
    shape = tuple(comfy.lora.calculate_shape(patcher.patches.get(key, []), unpatched, key))
    load = partial(_dense_weight, patcher, key, module)
    is_patched = key in patcher.patches
    if not stored:
        dense = replace(parts["weight"], spec=Spec(shape, parts["weight"].spec.dtype), load=load)
        if is_patched or module.weight.dtype not in FP8 or len(shape) != 2:
            return dense
        was, held = fp8.with_marker(Entry.of(module.weight.detach()))
        return replace(dense, was=was, as_stored=held)

    spec, held = Spec(shape, DECODED), {name: entry for name, entry in parts.items() if name != "bias"}
    share = sum(entry.spec.nbytes for entry in held.values()) / spec.nbytes
    dense = Entry(spec, load, stored.name, stored, stays and bool(kind_of(module)), packed_share=share)
    return dense if is_patched else replace(dense, as_stored=held)


def _loaded_state(patcher: Any, network: nn.Module) -> dict[str, Tensor]:
    """ComfyUI builds an encoder's towers even if its file has none. They then hold whatever was in RAM."""
    files = [origin.specs for origin in header_of(patcher)] if patcher.is_clip else []
    has_towers = not (files and all(files)) or any(is_in_tower(name) for specs in files for name in specs)
    return {name: tensor for name, tensor in network.state_dict().items() if has_towers or not is_in_tower(name)}


def source_and_origin(
    patcher: Any, prefix: str, network: nn.Module, target: str = AUTO, saving: bool = False, as_it_is: bool = False
) -> tuple[Source, Origin]:
    """`target` is the format option. When `saving`, what a quantize node chose stands."""
    state, modules = _loaded_state(patcher, network), dict(network.named_modules())
    origin = origin_of(patcher, state)
    formats = {layer: held for layer, module in modules.items() if (held := _stored_format(module, state, layer))}
    ours = record.KEY in origin.metadata or any(isinstance(module, PackedLayer) for module in modules.values())
    source = Source(f"the connected {'CLIP' if patcher.is_clip else 'MODEL'}", {}, dict(origin.metadata))
    source.file_name, source.record = origin.name, origin.made
    source.finished = as_it_is or (saving and origin.chosen) or is_finished(formats, ours, target)
    source.merged_patches = sum(key.startswith(prefix) for key in patcher.patches)
    for layer, tensors in group_by_layer(state.items()).items():
        module, dot, stored = modules.get(layer), "." if layer else "", formats.get(layer)
        key = f"{prefix}{layer}{dot}weight"
        parts = {
            name: Entry.of(tensor)
            if stored and name != "bias"
            else _as_in_its_file(tensor, origin.specs.get(f"{layer}{dot}{name}"))
            for name, tensor in tensors.items()
        }
        shape = dense_shape(module) if "weight" in parts else None
        table = module is not None and is_table(module)
        if (
            table
            and is_embedding(layer)
            and not stored
            and tensors["weight"].dtype in FP8
            and key not in patcher.patches
        ):
            embeddings.keep_fp8(source, layer, Entry.of(tensors["weight"]))
            continue
        if shape and (is_embedding(layer) or not table):
            stays = stored is not None and passes_through(layer, stored, source.finished, target)
            if stored and stays and key not in patcher.patches:
                source.stored[layer] = StoredLayer(stored, shape)
                if stored.stand_in:
                    parts[MARKER] = Entry.of(marker_tensor(stored.marker(*shape[:-2])))
            else:
                weight = _dense_entry(patcher, key, module, parts, stored, stays)
                parts = {"weight": weight} | ({"bias": parts["bias"]} if "bias" in parts else {})
        elif stored:
            source.stored[layer] = StoredLayer(stored, parts["weight"].spec.shape)
        elif "weight" in parts:
            parts["weight"] = replace(parts["weight"], linear=False)
        source.tensors |= {f"{layer}{dot}{name}": entry for name, entry in parts.items()}
    return source, origin


def model_source(patcher: Any, prefix: str, network: nn.Module, target: str = AUTO) -> Source:
    """One of `compat.networks(patcher)`. The patcher must be unloaded."""
    return source_and_origin(patcher, prefix, network, target)[0]


def with_settled_copies(source: Source, patcher: Any, prefix: str, converted: Container[str]) -> Source:
    """For saving: the tensors that are not quantized have the values that the model runs with, in their specs."""
    settled = {}
    for name, entry in source.tensors.items():
        if name in converted:
            continue
        spec, key, read = entry.spec, prefix + name, entry.read
        if key in patcher.patches and not entry.origin:
            shape = comfy.lora.calculate_shape(patcher.patches[key], torch.empty(spec.shape, device="meta"), key)
            spec = Spec(tuple(shape), spec.dtype)
            read = partial(patcher.patch_weight_to_device, key, device_to=patcher.load_device, return_weight=True)
        settled[name] = replace(entry, spec=spec, load=partial(_cast, read, spec.dtype))
    return replace(source, tensors=source.tensors | settled)
