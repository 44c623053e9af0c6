"""Model families: how to know one, and which of its block layers stay as they are. A family is one row."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple


class Family(NamedTuple):
    name: str
    signature: str  # the end of one tensor's name, as a regex; what precedes it is the model's prefix
    keep: str = ""  # a regex searched in layer names under that prefix


TRANSFORMER_VAE = "MiniMax-H3 VAE"  # the one VAE in which ComfyUI looks for quantized layers

# The first row that matches under a prefix wins.
FAMILIES = (
    Family(
        "HunyuanVideo", r"txt_in\.individual_token_refiner\.blocks\.0\.norm1\.weight", r"txt_in\.|byt5_in|vision_in"
    ),
    Family("FLUX.3", r"single_stream_modulations\.txt\.lin\.weight"),
    Family("Flux.2", r"double_stream_modulation_img\.lin\.weight", r"stream_modulation"),
    Family("Chroma", r"distilled_guidance_layer\.(0\.)?norms\.0\.(weight|scale)", r"distilled_guidance_layer|nerf_"),
    Family("Flux.1", r"double_blocks\.0\.img_attn\.norm\.key_norm\.(weight|scale)"),
    Family("Wan", r"head\.modulation", r"music_encoder|face_encoder|motion_encoder"),
    Family("Qwen-Image", r"transformer_blocks\.0\.img_mod\.1\.weight", r"transformer_blocks\.0\.img_mod\.1$"),
    Family("Qwen-Image 2.1", r"txt_in\.text_norm\.weight"),
    Family("Fibo 2", r"perceiver\.latent_queries", r"perceiver\."),
    Family("Z-Image", r"noise_refiner\.0\.attention\.k_norm\.weight", r"_refiner\.|dec_net\."),
    Family("LTX", r"patchify_proj\.weight", r"adaln_single|connector|to_gate_logits"),
    Family("SD3", r"joint_blocks\.0\.context_block\.attn\.qkv\.weight"),
    Family("SDXL", r"label_emb\.0\.0\.weight"),
    Family("MiniMax-H3", r"video_patch_proj\.weight", r"token_refiner\."),
    Family("Krea2", r"txtfusion\.projector\.weight", r"txtfusion\."),
    Family("MOSS-Image", r"shared_block_modulation\.weight", r"text_embedder\."),
    Family(TRANSFORMER_VAE, r"decoder\.transformer_blocks\.0\.scale1"),
    Family("gpt-oss", r"layers\.0\.self_attn\.sinks"),
    Family("Ming", r"thinker\.layers\.0\.attention\.query_key_value\.weight"),
    Family("T5/UMT5", r"encoder\.block\.0\.layer\.0\.SelfAttention\.k\.weight"),
    Family("CLIP", r"(text_model\.encoder\.layers\.0\.mlp\.fc1|transformer\.resblocks\.0\.ln_1)\.weight"),
    Family("Llama/Qwen/Gemma", r"model\.(language_model\.)?layers\.0\.post_attention_layernorm\.weight", r"per_layer_"),
)


def identify(names: Iterable[str]) -> dict[str, Family]:
    """The families in a file, by prefix. An all-in-one checkpoint has several."""
    text = "\n".join(names)
    found: dict[str, Family] = {}
    for family in FAMILIES:
        for match in re.finditer(rf"(?<![^.\n])(?:{family.signature})$", text, re.MULTILINE):
            found.setdefault(text[text.rfind("\n", 0, match.start()) + 1 : match.start()], family)
    return found
