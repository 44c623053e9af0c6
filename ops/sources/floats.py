"""Checkpoints of small floats with scales: FP8, NVFP4 outside ComfyUI's layout, and MXFP4."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

import comfy_kitchen
import torch
from comfy_kitchen.float_utils import to_blocked
from torch import Tensor

from ..formats import Spec
from .base import Source
from .decoding import DENSE, FP8, Decoded, Grid, Layer, Tensors, library


def scaled(layer: Layer, scale: str, origin: str, dtypes: Iterable[torch.dtype], grids: Iterable[Grid] = ()) -> Decoded:
    """An 8-bit weight times its scales."""
    n, k = layer.take_matrix("weight", *dtypes)
    grid = layer.take_scales(scale, n, k, grids)
    return Decoded(origin, 8, (n, k), lambda t, span: t["weight"][span].float() * grid.spread(t[scale], span, n, k))


def legacy_fp8(layer: Layer) -> Decoded:
    return scaled(layer, "scale_weight", "scaled FP8", (*FP8, *DENSE))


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
    n, _ = layer.take_matrix("weight_blocks", torch.uint8)
    layer.take("weight_scale", (torch.uint8,), (n, groups))
    decoder = library("transformers.integrations.mxfp4", "transformers", "MXFP4")

    def rows(t: Tensors, span: slice) -> Tensor:
        # It returns [experts, K, N].
        return decoder.convert_moe_packed_tensors(t["weight_blocks"][None, span], t["weight_scale"][None, span])[0].T

    return Decoded("MXFP4", 4, (n, groups * 32), rows)
