"""The layers that a file holds in one of ComfyUI's quantized formats. comfy-kitchen decodes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from ... import kernels
from ..bounded_json import PAST_LIMIT, parse_object
from ..errors import USE_ORIGINAL, W6A8Error
from ..formats import INT8, MARKER, REDOWNLOAD, W4A4, W4A8, W6A8, Format, check_rotation, check_w6a8, marker_tensor
from .base import Entry, Source
from .decoding import DENSE, FP8, Decoded, Layer, Tensors
from .floats import scaled

MAX_MARKER_BYTES = 65_536
_BYTES = (torch.int8, torch.uint8)


def unfold_header_markers(source: Source) -> None:
    """Markers in the header override those of the layers, so they become the layers' own."""
    if (text := source.metadata.pop("_quantization_metadata", None)) is None:
        return
    markers = parse_object(text.encode(errors="replace"), "its _quantization_metadata", REDOWNLOAD).get("layers")
    if not isinstance(markers, dict):
        raise W6A8Error("its _quantization_metadata lists no layers", REDOWNLOAD)
    layers = source.by_layer()
    for name, marker in markers.items():
        # A header can outlive the layers that it lists, and the prefix that they had.
        if layer := next((layer for layer in (name, f"model.diffusion_model.{name}") if layer in layers), None):
            source.tensors[f"{layer}.{MARKER}"] = Entry.of(marker_tensor(marker))


def read(layer: Layer) -> dict[str, Any]:
    entry = layer.parts[MARKER]
    if entry.spec.nbytes > MAX_MARKER_BYTES:
        raise W6A8Error(f"its {MARKER} marker is past the limit of {MAX_MARKER_BYTES:,} bytes", PAST_LIMIT)
    raw = entry.read().reshape(-1).view(torch.uint8).numpy().tobytes() if entry.spec.nbytes else b""
    return parse_object(raw, f"its {MARKER} marker", REDOWNLOAD)


def format_of(layer: Layer) -> Format:
    marker = read(layer)
    name = marker.get("format")
    if not isinstance(name, str) or name not in FORMATS:
        raise W6A8Error(f"its marker names the format {name!r:.80}, which this pack does not know", USE_ORIGINAL)
    stored = Format.from_marker(marker | {"convrot": True} if name == W4A4 else marker)
    if name == W4A8 and layer.has("weight") and layer.has("weight_s_rel"):
        # Converters for older hosts label 6-bit layers as 4-bit. The packed width tells them apart.
        groups = layer.parts["weight_s_rel"].spec.shape[-1:]
        if layer.parts["weight"].spec.shape[-1:] == tuple(count * stored.group_size // 4 * 3 for count in groups):
            return replace(stored, name=W6A8)
    return stored


def _kitchen(layout: Any, codes: Tensor, k: int, **params: Any) -> Tensor:
    return layout.dequantize(codes, layout.Params(orig_dtype=torch.float32, orig_shape=(len(codes), k), **params))


def _as_fp8(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales


def _take_swizzled(layer: Layer, dtype: torch.dtype, n: int, groups: int) -> None:
    layer.take("weight_scale", (dtype, torch.uint8), (-(-n // 128) * 128, -(-groups // 4) * 4))


def _tiles(scales: Tensor, span: slice) -> Tensor:
    return scales[span.start : -(-span.stop // 128) * 128]


def _float8(layer: Layer, stored: Format) -> Decoded:
    return scaled(layer, "weight_scale", "FP8", (*FP8, *DENSE))


def _mxfp8(layer: Layer, stored: Format) -> Decoded:
    n, k = layer.take_matrix("weight", torch.float8_e4m3fn)
    if k % 32:
        raise layer.mismatch("weight")
    _take_swizzled(layer, torch.float8_e8m0fnu, n, k // 32)

    def rows(t: Tensors, span: slice) -> Tensor:
        scales = _tiles(t["weight_scale"], span).view(torch.float8_e8m0fnu)
        return _kitchen(kitchen.TensorCoreMXFP8Layout, t["weight"][span], k, scale=scales)

    return Decoded("MXFP8", 8, (n, k), rows)


def _nvfp4(layer: Layer, stored: Format) -> Decoded:
    n, width = layer.take_matrix("weight", torch.uint8)
    if width % 8:
        raise layer.mismatch("weight")
    _take_swizzled(layer, torch.float8_e4m3fn, n, width // 8)
    layer.take("weight_scale_2", DENSE, (), (1,))

    def rows(t: Tensors, span: slice) -> Tensor:
        scales = {"scale": t["weight_scale_2"].float(), "block_scale": _as_fp8(_tiles(t["weight_scale"], span))}
        return _kitchen(kitchen.TensorCoreNVFP4Layout, t["weight"][span], 2 * width, **scales)

    return Decoded("NVFP4", 4, (n, 2 * width), rows)


def _int8(layer: Layer, stored: Format) -> Decoded:
    if not stored.rotation:
        return scaled(layer, "weight_scale", "INT8", (torch.int8,))
    n, k = layer.take_matrix("weight", torch.int8)
    grid = layer.take_scales("weight_scale", n, k)
    check_rotation(stored, k)

    def rows(t: Tensors, span: slice) -> Tensor:
        rotation = {"convrot": True, "convrot_groupsize": stored.rotation}
        scales = grid.spread(t["weight_scale"], span, n, k)
        return _kitchen(kitchen.TensorWiseINT8Layout, t["weight"][span], k, scale=scales, **rotation)

    return Decoded(stored.label, 8, (n, k), rows)


def _w4a4(layer: Layer, stored: Format) -> Decoded:
    n, width = layer.take_matrix("weight", torch.int8)
    layer.take("weight_scale", DENSE, (n,), (n, 1))
    check_rotation(stored, 2 * width)

    def rows(t: Tensors, span: slice) -> Tensor:
        params = {"scale": t["weight_scale"][span].flatten().float(), "convrot_groupsize": stored.rotation}
        return _kitchen(kitchen.TensorCoreConvRotW4A4Layout, t["weight"][span], 2 * width, **params)

    return Decoded("W4A4", 4, (n, 2 * width), rows)


def _w4a8(layer: Layer, stored: Format) -> Decoded:
    n, width = layer.take_matrix("weight", *_BYTES)
    k = 2 * width
    if stored.group_size < 1 or k % stored.group_size:
        raise W6A8Error(f"group size {stored.group_size} does not divide the {k} columns", REDOWNLOAD)
    check_rotation(stored, k)
    layer.take("weight_s_rel", (torch.float8_e4m3fn, torch.uint8, *DENSE), (n, k // stored.group_size))
    layer.take("weight_s_channel", DENSE, (n,))
    if layer.has("weight_codebook"):
        layer.take("weight_codebook", DENSE, (16,))
    if layer.has("weight_correction"):
        layer.take("weight_correction", DENSE, (k // stored.group_size, n))

    def rows(t: Tensors, span: slice) -> Tensor:
        return _kitchen(
            kitchen.AsymW4A8Int8Layout, t["weight"][span].view(torch.int8), k,
            scale=_as_fp8(t["weight_s_rel"][span]), s_channel=t["weight_s_channel"][span].float(),
            codebook=t.get("weight_codebook"), group_size=stored.group_size, convrot_groupsize=stored.rotation,
            correction=t["weight_correction"][:, span] if "weight_correction" in t else None,
        )  # fmt: skip

    return Decoded("W4A8", 4, (n, k), rows)


def _w6a8(layer: Layer, stored: Format) -> Decoded:
    shape = check_w6a8(stored, {part: entry.spec for part, entry in layer.parts.items()})
    layer.take_matrix("weight", *_BYTES)
    layer.taken |= {part: layer.parts[part] for part in ("weight_s_rel", "weight_s_channel")}

    def rows(t: Tensors, span: slice) -> Tensor:
        scales = t["weight_s_rel"][span]
        scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
        tensors = t["weight"][span].view(torch.int8), scales, t["weight_s_channel"][span].float()
        return kernels.dequantize(kernels.Packed(*tensors, stored.group_size, stored.rotation))

    return Decoded("W6A8", 6, shape, rows)


FORMATS: dict[str, Callable[[Layer, Format], Decoded]] = {
    "float8_e4m3fn": _float8,
    "float8_e5m2": _float8,
    "mxfp8": _mxfp8,
    "nvfp4": _nvfp4,
    INT8: _int8,
    W4A4: _w4a4,
    W4A8: _w4a8,
    W6A8: _w6a8,
}


def decode(layer: Layer, stored: Format) -> Decoded:
    return FORMATS[stored.name](layer, stored)._replace(weight_only=stored.stays_weight_only)


def may_be_padded(layer: Layer, stored: Format) -> bool:
    """MXFP8 pads both sides to 32 with zeros and forgets the true shape, which only the model knows."""
    weight = layer.parts["weight"]
    if stored.name != "mxfp8" or (weight.peek and weight.peek().float()):
        return False
    codes = weight.read().view(torch.uint8)
    return not (codes[-1].any() and codes[:, -1].any())


def dense_weight(name: str, parts: dict[str, Entry]) -> Entry:
    """The weight of any layer of an open source, decoded if it is one that passes through."""
    if MARKER not in parts:
        return parts["weight"]
    layer = Layer(name, parts)
    return layer.entry(decode(layer, format_of(layer)))
