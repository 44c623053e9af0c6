"""Model families: how to know one, what it needs, and which of its block layers stay. A family is one row."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple


class Family(NamedTuple):
    name: str
    signature: str  # the end of one tensor's name, as a regex; what precedes it is the model's prefix
    keep: str = ""  # a regex searched in layer names under that prefix
    needs: str = ""  # the names of tensors that ComfyUI cannot load it without, with spaces between


TRANSFORMER_VAE = "MiniMax-H3 VAE"  # the one VAE in which ComfyUI looks for quantized layers
_FLUX_INPUTS = "img_in.weight txt_in.weight time_in.in_layer.weight"

# The first row that matches under a prefix wins.
FAMILIES = (
    Family(
        "HunyuanVideo",
        r"txt_in\.individual_token_refiner\.blocks\.0\.norm1\.weight",
        r"txt_in\.|byt5_in|vision_in",
        needs="img_in.proj.weight txt_in.input_embedder.weight time_in.in_layer.weight final_layer.linear.weight",
    ),
    Family("FLUX.3", r"single_stream_modulations\.txt\.lin\.weight"),
    Family("Flux.2", r"double_stream_modulation_img\.lin\.weight", r"stream_modulation", needs=_FLUX_INPUTS),
    Family(
        "Chroma",
        r"distilled_guidance_layer\.(0\.)?norms\.0\.(weight|scale)",
        r"distilled_guidance_layer|nerf_",
        needs="txt_in.weight distilled_guidance_layer.in_proj.weight distilled_guidance_layer.out_proj.weight",
    ),
    Family("Flux.1", r"double_blocks\.0\.img_attn\.norm\.key_norm\.(weight|scale)", needs=_FLUX_INPUTS),
    Family(
        "Wan",
        r"head\.modulation",
        r"music_encoder|face_encoder|motion_encoder",
        needs="patch_embedding.weight text_embedding.0.weight time_embedding.0.weight blocks.0.ffn.0.weight "
        "head.head.weight",
    ),
    Family(
        "Qwen-Image",
        r"transformer_blocks\.0\.img_mod\.1\.weight",
        r"transformer_blocks\.0\.img_mod\.1$",
        needs="img_in.weight txt_in.weight proj_out.weight",
    ),
    Family("Qwen-Image 2.1", r"txt_in\.text_norm\.weight"),
    Family("Fibo 2", r"perceiver\.latent_queries", r"perceiver\."),
    Family(
        "Z-Image",
        r"noise_refiner\.0\.attention\.k_norm\.weight",
        r"_refiner\.|dec_net\.",
        needs="cap_embedder.0.weight cap_embedder.1.weight x_embedder.weight",
    ),
    Family(
        "LTX",
        r"patchify_proj\.weight",
        r"adaln_single|connector|to_gate_logits",
        needs="adaln_single.emb.timestep_embedder.linear_1.bias transformer_blocks.0.attn2.to_k.weight proj_out.weight",
    ),
    Family(
        "SD3",
        r"joint_blocks\.0\.context_block\.attn\.qkv\.weight",
        needs="x_embedder.proj.weight t_embedder.mlp.0.weight t_embedder.mlp.2.weight",
    ),
    Family("SDXL", r"label_emb\.0\.0\.weight", needs="input_blocks.0.0.weight time_embed.0.weight time_embed.2.weight"),
    Family(
        "MiniMax-H3",
        r"video_patch_proj\.weight",
        r"token_refiner\.",
        needs="audio_patch_proj.weight condition_proj.weight final_layer.video_out.weight final_layer.audio_out.weight "
        "blocks.0.attn.q_norm.weight blocks.0.attn.qkv_proj.weight blocks.0.mlp.fc1.weight rope.inv_freq",
    ),
    Family(
        "Krea2",
        r"txtfusion\.projector\.weight",
        r"txtfusion\.",
        needs="first.weight blocks.0.attn.wq.weight blocks.0.attn.wk.weight txtfusion.layerwise_blocks.0.prenorm.scale",
    ),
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
