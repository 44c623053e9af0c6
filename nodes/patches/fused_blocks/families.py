"""Which of ComfyUI's blocks have a fused form. A block is one row."""

from __future__ import annotations

from typing import NamedTuple


class Fused(NamedTuple):
    function: str  # "module.name" in this folder. It is imported only for a model that has the block
    streams: tuple[str, ...]  # the arguments that the block returns changed, in the order of its result
    skipped: tuple[str, ...] = ()  # functions of the block's own module that the fused form does not call as it does
    # Of ComfyUI's estimate of working memory. What is left still covers ComfyUI's own block, which may have to run.
    memory_share: float = 1.0
    # Arguments by which another node's code runs in the place of a part, each with that part. A trial runs the part.
    overrides: tuple[tuple[str, str], ...] = ()


_FLUX = ("attention", "apply_mod", "modulated_norm")
_LTX = ("apply_rotary_emb", "apply_rotary_emb_qk", "apply_cross_attention_adaln")

FUSED = {
    "comfy.ldm.flux.layers.DoubleStreamBlock": Fused("flux.double_block", ("img", "txt"), _FLUX),
    "comfy.ldm.flux.layers.SingleStreamBlock": Fused("flux.single_block", ("x",), _FLUX),
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": Fused(
        "qwen_image.block", ("encoder_hidden_states", "hidden_states"), ("apply_rope1",)
    ),
    "comfy.ldm.lumina.model.JointTransformerBlock": Fused(
        "z_image.block", ("x",), ("modulate", "apply_gate", "clamp_fp16")
    ),
    "comfy.ldm.wan.model.WanAttentionBlock": Fused("wan.block", ("x",), ("apply_rope1", "repeat_e", "modulate"), 0.75),
    "comfy.ldm.lightricks.model.BasicTransformerBlock": Fused("ltx.video_block", ("x",), _LTX, 0.75),
    "comfy.ldm.lightricks.av_model.BasicAVTransformerBlock": Fused("ltx.audio_video_block", ("x",), _LTX),
    "comfy.ldm.minimax.model.DiTBlock": Fused(
        "minimax_h3.block", ("x",), ("_mod_scale_shift", "_mod_gate", "_mod_row"), overrides=(("attention", "attn"),)
    ),
    "comfy.ldm.modules.attention.BasicTransformerBlock": Fused("sdxl.block", ("x",)),
}
