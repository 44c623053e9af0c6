"""Which layers are quantized. The general rule converts a model that no family row describes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from ..layer_kinds import is_embedding, is_vocabulary
from .table import Family, identify

# A numbered part with a name after it. The bare index of an nn.Sequential is not a block.
_BLOCK = re.compile(r"(?:^|\.)\d+(?=\.(?:\d+\.)*[^\d.])")

# The Linear layers whose number of columns comfy/model_detection.py reads. Packing changes that number.
_READ_AT_THE_TOP = (
    "img_in", "txt_in", "vector_in.in_layer",  # Flux, Qwen-Image, Lens
    "txt_in.input_embedder",  # HunyuanVideo
    "y_embedder.mlp.0", "context_embedder",  # SD3
    "label_emb.0.0",  # SDXL, SVD
    "cap_embedder.1", "x_embedder", "dec_net.input_embedder.embedder.0",  # Lumina, Z-Image, Hunyuan3D 2.1
    "condition_proj", "time_embedder.proj_in",  # MiniMax-H3
    "first", "txtfusion.projector",  # Krea2
    "to_global_embed.0", "to_cond_embed.0", "transformer.project_in",  # Stable Audio
    "patch_embed.proj", "patch_embed.text_proj", "ofs_embedding_linear_1",  # CogVideoX
    "latent_in", "cond_in",  # Hunyuan3D
    "cond_seq_linear",  # AuraFlow
    "extra_embedder.0",  # HunyuanDiT
    "x_embedder.proj.1",  # Cosmos
    "input_proj",  # Ideogram
    "visual_embeddings.in_layer",  # Kandinsky
    "cam_dec.fc_t",  # Depth Anything
)  # fmt: skip
_READ_IN_BLOCKS = (
    "transformer_blocks.0.attn2.to_k",  # SD1, SD2, SDXL, SVD, LTX
    "blocks.0.norm1.linear",  # CogVideoX
    "down_blocks.1.0.channelwise.0",  # Cascade B
    "layers.0.self_attn.to_qkv",  # Stable Audio
    "layers.0.to_local_embed.0",
)
# Those whose number of rows it reads, and that may be narrow enough for NVFP4 and MXFP8 to pad them.
_ROWS_READ = (
    "final_layer.linear", "dec_net.final_layer.linear",  # SD3, HunyuanVideo, Z-Image
    "final_layer.video_out", "final_layer.audio_out",  # MiniMax-H3
    "head.head",  # Wan
    "proj_out",  # Lens, Mage-Flow
    "lq_proj.gate_modules.0.content_proj",  # PiD
)  # fmt: skip
_TOP = r"^((model\.)?diffusion_model\.|(model\.){1,2}|net\.)?"

_ROWS = re.compile(rf"{_TOP}({'|'.join(map(re.escape, _ROWS_READ))})$")
SHAPE_IS_READ = "ComfyUI reads its shape to recognise the model"

# Quantizing these gives a file that does not load, so not even `include` reaches them.
_UNLOADABLE = {
    SHAPE_IS_READ: (
        rf"{_TOP}({'|'.join(map(re.escape, _READ_AT_THE_TOP))})$|(^|\.)({'|'.join(map(re.escape, _READ_IN_BLOCKS))})$"
    ),
    "ComfyUI builds it as a plain torch layer": r"(^|\.)(duration_head|conditioner\.conditioners)\.",
    "ComfyUI splits it while loading": r"pixel_blocks\.\d+\.adaLN_modulation\.0$|transformer\.resblocks\.",
}
_NEVER = _UNLOADABLE | {
    "a table, but no token embedding": (
        r"(^|\.)(embed_tokens\w*|wte|wpe|relative_attention_bias|\w*_embeddings?|pos_emb\w*|embedding"
        r"|(cls|label|query|no_mask|not_a_point)_embed|(style|controlnet_mode)_embedder|embed_image_indicator"
        r"|embedding_table|lyric_embs|trainable_cond_mask|(iou|obj_score|presence)_token|mask_tokens|reference_points)$"
    ),
    "the VAE of a checkpoint": r"^(first_stage_model|vae|audio_vae|vocoder|pretransform)\.",
}
_KEPT = {
    "vision or audio tower": (
        r"(^|\.)(visual|vision(_model|_tower|_encoder)?|audio_(model|tower|encoder)|multi_?modal_projector)\."
    ),
    "input, time or output layer": (
        r"(^|\.)(\w*_embedder\d*|time_\w*emb\w*|emb_layers|caption_projection|final_layer)(\.|$)"
    ),
}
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
        self.families: dict[str, Family] = identify(names)
        self._block_sizes = Counter(map(_block, layers))

    def forbids(self, layer: str, columns: int) -> str | None:
        """Why the layer cannot be quantized, if it cannot."""
        if columns % 64 or not columns:
            return f"{columns} columns are not a multiple of 64"
        return _first_match(_UNLOADABLE if is_embedding(layer) else _NEVER, layer)

    def keeps(self, layer: str, rows: int) -> str | None:
        """Why the layer is better left as it is, if it is."""
        prefix = max((prefix for prefix in self.families if layer.startswith(prefix)), key=len, default=None)
        if prefix is not None:
            family = self.families[prefix]
            if family.name == "CLIP" and prefix:
                return "stock ComfyUI cannot load a quantized CLIP from a checkpoint"
            if family.keep and not is_vocabulary(layer) and re.search(family.keep, layer):
                return f"kept in {family.name} models"
        if is_vocabulary(layer):
            return None
        block = _block(layer)
        if block is None or self._block_sizes[block] < 2:
            return "outside the repeated blocks"
        if rows <= _MAX_EXPERTS and _ROUTER.search(layer):
            return "router or small gate"
        if rows < 64:
            return "too small to gain"
        return _first_match(_KEPT, layer)
