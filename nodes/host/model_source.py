"""A loaded MODEL or CLIP as a source, with its patches merged."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import comfy.lora
import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...ops.convert import safetensors_io
from ...ops.errors import W6A8Error
from ...ops.formats import MARKER, W4A8, W6A8, Format, Spec, marker_tensor, parse_marker
from ...ops.sources.base import Entry, Source, StoredLayer, group_by_layer
from ...ops.tensor import layout
from ..layers.linear import W6A8Linear
from . import compat

HEADER = "w6a8_header"  # the attachment that holds the header of the file that a model came from
_STAYS_PACKED = (W6A8, W4A8, "convrot_w4a4", "nvfp4")  # 6 bits would only make these larger or worse


def header_of(patcher: Any) -> dict[str, str]:
    """The header of the model's file. Its `config` decides the architecture of LTX, Wan and MiniMax."""
    if (known := patcher.get_attachment(HEADER)) is not None:
        return dict(known)
    origin = patcher.cached_patcher_init[1][0] if patcher.cached_patcher_init else None  # a stock loader's path
    try:
        header = safetensors_io.read_header(Path(origin)).metadata if isinstance(origin, str) else {}
    except (W6A8Error, OSError):
        header = {}  # a .ckpt has none
    header.pop("_quantization_metadata", None)
    return header


def _dense_weight(patcher: Any, key: str, module: Any) -> Tensor:
    """The weight of a Linear, decoded and patched in float32."""
    weight, patches = module.weight.detach(), patcher.patches.get(key, [])
    if not isinstance(weight, QuantizedTensor) and not patches:
        return weight
    weight = weight.to(patcher.load_device).to(torch.float32, copy=True)
    if isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    if (smoothing := getattr(module, "pre_quant_scale", None)) is not None:
        weight = weight * smoothing.to(weight)
    return comfy.lora.calculate_weight(patches, weight, key)


def _as_host_patches_it(patcher: Any, key: str, dtype: torch.dtype) -> Tensor:
    return patcher.patch_weight_to_device(key, device_to=patcher.load_device, return_weight=True).to(dtype)


def _cast(read: Any, dtype: torch.dtype) -> Tensor:
    return read().to(dtype)


def _is_six_bit(module: Any) -> bool:
    return W6A8Linear.replaces(module) and layout.format_of(module.weight).name == W6A8


def _stored_format(module: nn.Module, state: dict[str, Tensor], layer: str) -> Format | None:
    if W6A8Linear.replaces(module):
        return layout.format_of(module.weight)
    marker = state.get(f"{layer}.{MARKER}")
    return None if marker is None else Format.from_marker(parse_marker(marker.numpy().tobytes()))


def model_source(patcher: Any, prefix: str, network: nn.Module) -> Source:
    """One of `host.networks(patcher)`. The patcher must be unloaded."""
    state = network.state_dict()
    source = Source(f"the connected {'CLIP' if patcher.is_clip else 'MODEL'}", {}, header_of(patcher))
    modules = dict(network.named_modules())
    finished = any(isinstance(module, W6A8Linear) or _is_six_bit(module) for module in modules.values())
    for layer, parts in group_by_layer((name, Entry.of(tensor)) for name, tensor in state.items()).items():
        module, dot = modules.get(layer), "." if layer else ""
        key = f"{prefix}{layer}{dot}weight"
        stored = None if module is None else _stored_format(module, state, layer)
        if module is not None and "weight" in parts and compat.is_linear(module):
            patches = patcher.patches.get(key, [])
            if stored and (finished or stored.name in _STAYS_PACKED) and not patches:
                source.stored[layer] = StoredLayer(stored, tuple(module.weight.shape))
                if stored.name == W6A8:
                    parts[MARKER] = Entry.of(marker_tensor(stored.marker()))
            else:
                shape = comfy.lora.calculate_shape(patches, module.weight, key)
                read = partial(_dense_weight, patcher, key, module)
                was_six_bit = bool(stored and stored.name == W6A8)
                weight = Entry(
                    Spec(tuple(shape), module.weight.dtype), read, stored.name if stored else "", was_six_bit
                )
                parts = {"weight": weight} | ({"bias": parts["bias"]} if "bias" in parts else {})
        elif stored:
            source.stored[layer] = StoredLayer(stored, parts["weight"].spec.shape)
        elif "weight" in parts:
            parts["weight"] = Entry(parts["weight"].spec, parts["weight"].read, linear=False)
        source.tensors |= {f"{layer}{dot}{name}": entry for name, entry in parts.items()}
    return source


def settle_copies(source: Source, patcher: Any, prefix: str, converted: set[str]) -> None:
    """Before saving: give the tensors that are not quantized the values and types that the model runs with."""
    for name, entry in source.tensors.items():
        if name in converted:
            continue
        spec, key = entry.spec, prefix + name
        if entry.origin:
            source.tensors[name] = Entry(spec, partial(_cast, entry.read, spec.dtype))
        elif key in patcher.patches:
            shape = comfy.lora.calculate_shape(patcher.patches[key], torch.empty(spec.shape, device="meta"), key)
            source.tensors[name] = Entry(
                Spec(tuple(shape), spec.dtype), partial(_as_host_patches_it, patcher, key, spec.dtype)
            )
