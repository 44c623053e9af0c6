"""Which layers are quantized. The general rule converts a model that is of no known family."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ..layer_kinds import is_embedding, is_in_tower, is_vocabulary
from .family import Family
from .table import FAMILIES, identify
from .text_encoders import CLIP

# A numbered part with a name after it. The bare index of an nn.Sequential is not a block.
_BLOCK = re.compile(r"(?:^|\.)\d+(?=\.(?:\d+\.)*[^\d.])")

_TOP = r"^((model\.)?diffusion_model\.|(model\.){1,2}|net\.)?"
_COLUMNS = "|".join(
    (r"(^|\.)" if _BLOCK.search(layer) else _TOP) + f"{re.escape(layer)}$"  # a block may be in any stack
    for family in FAMILIES
    for layer in family.columns_read.split()
)
_ROWS = re.compile(rf"{_TOP}({'|'.join(re.escape(name) for family in FAMILIES for name in family.rows_read.split())})$")
SHAPE_IS_READ = "ComfyUI reads its shape to recognise the model"

# Quantizing these gives a file that does not load, so not even `include` reaches them.
_UNLOADABLE = {
    SHAPE_IS_READ: _COLUMNS,
    "ComfyUI builds it as a plain torch layer": "|".join(family.plain for family in FAMILIES if family.plain),
    "ComfyUI splits it while loading": "|".join(family.split for family in FAMILIES if family.split),
}
_NEVER = _UNLOADABLE | {
    "a table, but no token embedding": (
        r"(^|\.)(embed_tokens\w*|wte|wpe|relative_attention_bias|\w*_embeddings?|pos_emb\w*|embedding"
        r"|llm_adapter\.embed"
        r"|(cls|label|query|no_mask|not_a_point)_embed|(style|controlnet_mode)_embedder|embed_image_indicator"
        r"|embedding_table|lyric_embs|trainable_cond_mask|(iou|obj_score|presence)_token|mask_tokens|reference_points)$"
    ),
    # Of Hunyuan3D and Stable Cascade. ComfyUI never opens one quantized.
    "the image encoder of a checkpoint": r"^(conditioner\.main_image_encoder|clip_l_vision)\.",
    "the VAE of a checkpoint": r"^(first_stage_model|vae|audio_vae|vocoder|pretransform)\.",
}
_AT_AN_END = re.compile(r"(^|\.)(\w*_embedder\d*|time_\w*emb\w*|emb_layers|caption_projection|final_layer)(\.|$)")
_ROUTER = re.compile(r"(^|\.)(gate|(\w+_)?gate\.proj|router|router\.\w+|shared_expert_gate)$")
_MAX_EXPERTS = 512  # a "gate" with more rows is the gate of an MLP or of attention


def _first_match(rules: Mapping[str, str], layer: str) -> str | None:
    return next((reason for reason, pattern in rules.items() if re.search(pattern, layer)), None)


def unloadable(layer: str) -> str | None:
    """Why ComfyUI fails on a file in which any converter packed this layer, if it does."""
    return _first_match(_UNLOADABLE, layer)


def rows_are_read(layer: str) -> bool:
    return bool(_ROWS.search(layer))


def _block(layer: str) -> str | None:
    match = _BLOCK.search(layer)
    return layer[: match.end()] if match else None


class Policy:
    def __init__(self, names: list[str], layers: list[str]) -> None:
        """`names` are all tensors of the source, and `layers` those layers that have a 2-D weight or are banks."""
        self.families = identify(names)
        self._names = set(names)
        self._block_sizes = Counter(map(_block, layers))

    def _family_of(self, layer: str) -> tuple[str, Family]:
        """With its prefix. A layer of no known model has a family that says nothing."""
        prefix = max((prefix for prefix in self.families if layer.startswith(prefix)), key=len, default="")
        return prefix, self.families.get(prefix, Family(""))

    def forbids(self, layer: str, columns: int) -> str | None:
        """Why the layer cannot be quantized, if it cannot."""
        if columns % 64 or not columns:
            return f"{columns} columns are not a multiple of 64"
        return _first_match(_UNLOADABLE if is_embedding(layer) else _NEVER, layer)

    def may_have_marker(self, layer: str) -> bool:
        """Whether ComfyUI loads it in a format of 8 bits, which leaves its shape as it is."""
        reason = _first_match(_UNLOADABLE if is_embedding(layer) else _NEVER, layer)
        in_bundled_clip = any(
            family is CLIP and prefix and layer.startswith(prefix) for prefix, family in self.families.items()
        )
        return reason in (None, SHAPE_IS_READ) and not in_bundled_clip

    def needs_8_bits(self, layer: str) -> str | None:
        """Why the layer gets INT8 whatever format is asked for, if it does."""
        prefix, family = self._family_of(layer)
        holds = family.int8 and (not family.int8_needs or prefix + family.int8_needs in self._names)
        return f"sensitive in {family.name} models" if holds and re.search(family.int8, layer) else None

    def keeps(self, layer: str, rows: int) -> str | None:
        """Why the layer is better left as it is, if it is."""
        prefix, family = self._family_of(layer)
        if family is CLIP and prefix:
            return "stock ComfyUI cannot load a quantized CLIP from a checkpoint"
        if is_vocabulary(layer) or self.needs_8_bits(layer):
            return None
        if family.keep and re.search(family.keep, layer):
            return f"kept in {family.name} models"
        block = _block(layer)
        if block is None or self._block_sizes[block] < 2:
            return "outside the repeated blocks"
        if rows <= _MAX_EXPERTS and _ROUTER.search(layer):
            return "router or small gate"
        if rows < 64:
            return "too small to gain"
        if is_in_tower(layer):
            return "vision or audio tower"
        return "input, time or output layer" if _AT_AN_END.search(layer) else None
