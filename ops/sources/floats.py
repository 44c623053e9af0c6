"""Checkpoints of small floats with scales: FP8, NVFP4 outside ComfyUI's layout, and MXFP4."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import comfy_kitchen
import torch
from comfy_kitchen.float_utils import e8m0_to_f32, fp4_x2_to_f32, to_blocked
from torch import Tensor

from ..errors import USE_ORIGINAL, W6A8Error
from ..formats import Spec
from ..formats.decoding import DENSE, FP8, Decoded, Grid, Tensors, scaled
from .base import Source
from .decoding import Layer

_OTHER_SCALES = ("scale", "scales", "weight_scales", "w_scale", "wscale", "_scale")


def legacy_fp8(layer: Layer) -> Decoded:
    return scaled(layer, "scale_weight", "scaled FP8", (*FP8, *DENSE))


def other_scale(layer: Layer) -> str | None:
    """The scale of an FP8 matrix, under a name that no one format owns."""
    if not layer.has("weight", *FP8) or len(layer.parts["weight"].spec.shape) < 2:
        return None
    return next(filter(layer.has, _OTHER_SCALES), None)


def unlabelled_fp8(layer: Layer) -> Decoded:
    """One scale in all, or one a row. Any other shape has several meanings, and nothing here says which."""
    part = other_scale(layer)
    assert part
    if layer.scheme.method not in ("", "fp8"):
        raise layer.unread_method()
    scale, shape = layer.parts[part], layer.parts["weight"].spec.shape
    is_plain = math.prod(scale.spec.shape) == 1 or (len(shape) == 2 and scale.spec.shape in (shape[:1], (shape[0], 1)))
    if not is_plain or scale.spec.dtype not in DENSE:
        raise W6A8Error(
            f"its {part}, {scale.spec.dtype} of shape {scale.spec.shape}, may be a scale that this pack does not read",
            "Put the model's config.json in the same folder, or convert the BF16 original",
        )
    decoded = scaled(layer, part, "scaled FP8", FP8)
    # Scaled codes reach into the hundreds and weights do not, so such a scale is the one that made the codes.
    if scale.read().min() > 1:
        raise W6A8Error(f"its {part} is above 1, so it may divide the weight rather than multiply it", USE_ORIGINAL)
    return decoded


def block_fp8(layer: Layer) -> Decoded:
    """As transformers writes it. Despite their name, the scales multiply."""
    block = layer.config("fp8").get("weight_block_size") or (128, 128)
    return scaled(layer, "weight_scale_inv", "FP8", FP8, [Grid(*map(int, block))])


def plain_nvfp4(layer: Layer, codes: str, whole_scale: str, power: int) -> Decoded:
    """NVFP4 with the even column in the low nibble and its scales row by row: both unlike ComfyUI's."""
    n, width = layer.take_matrix(codes, torch.uint8)
    layer.take("weight_scale", (torch.float8_e4m3fn,), (n, -1 if width % 8 else width // 8))
    layer.take(whole_scale, DENSE, (), (1,))

    def rows(t: Tensors, span: slice) -> Tensor:
        scales = to_blocked(t["weight_scale"][span], flatten=False)
        whole = t[whole_scale].float() ** power
        return comfy_kitchen.dequantize_nvfp4(t[codes][span], whole, scales, torch.float32, hi_first=False)

    return Decoded("NVFP4", 4, (n, 2 * width), rows)


def modelopt_nvfp4(layer: Layer) -> Decoded:
    layer.config("modelopt")  # only the config tells these tensors from ComfyUI's own without their marker
    return plain_nvfp4(layer, "weight", "weight_scale_2", 1)


def microscaled(layer: Layer, codes: str) -> Decoded:
    """MXFP8, or MXFP4 with the even column in the low nibble. 32 columns share a power of two, stored row by row."""
    n, width = layer.take_matrix(codes, torch.uint8, torch.float8_e4m3fn)
    bits = 4 if layer.has(codes, torch.uint8) else 8
    k = width * 8 // bits
    layer.take("weight_scale", (torch.uint8, torch.float8_e8m0fnu), (n, -1 if k % 32 else k // 32))

    def rows(t: Tensors, span: slice) -> Tensor:
        stored = t[codes].flatten(1)[span]
        values = fp4_x2_to_f32(stored, hi_first=False) if bits == 4 else stored.float()
        return values * e8m0_to_f32(t["weight_scale"][span].view(torch.uint8)).repeat_interleave(32, dim=1)

    return Decoded(f"MXFP{bits}", bits, (n, k), rows)


def split_mxfp4_names(source: Source) -> None:
    """Make `up_blocks`, `up_scales` and `up_bias` the parts of a layer `up`, as in every other format."""
    stems = {
        match[1]
        for name, entry in source.tensors.items()
        if entry.spec.dtype == torch.uint8 and (match := re.fullmatch(r"(.+)_(blocks|scales)", name, re.DOTALL))
    }
    parts = {"_blocks": ".weight_blocks", "_scales": ".weight_scale", "_bias": ".bias"}
    renamed = {stem + old: stem + new for stem in stems for old, new in parts.items()}
    source.tensors = {renamed.get(name, name): entry for name, entry in source.tensors.items()}


def mxfp4(layer: Layer) -> Decoded:
    blocks = layer.parts["weight_blocks"]
    if len(blocks.spec.shape) not in (3, 4) or blocks.spec.shape[-1] != 16:
        raise layer.mismatch("weight_blocks")
    *outer, groups, _ = blocks.spec.shape
    layer.parts["weight_blocks"] = replace(blocks, spec=Spec((*outer, groups * 16), blocks.spec.dtype))
    return microscaled(layer, "weight_blocks")
