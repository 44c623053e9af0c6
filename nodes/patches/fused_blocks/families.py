"""Which of ComfyUI's blocks have a hand-written form. A block is one row."""

from __future__ import annotations

from typing import NamedTuple


class Fused(NamedTuple):
    function: str  # "module.name" in this folder. It is imported only for a model that has the block
    streams: tuple[str, ...]  # the arguments that the block returns changed, in the order of its result
    # Of ComfyUI's estimate of working memory. What is left still covers ComfyUI's own block, which may have to run.
    memory_share: float = 1.0
    # Arguments by which another node's code runs in the place of a part, each with that part. A trial runs the part.
    overrides: tuple[tuple[str, str], ...] = ()


FUSED = {
    "comfy.ldm.flux.layers.DoubleStreamBlock": Fused("flux.double_block", ("img", "txt")),
    "comfy.ldm.flux.layers.SingleStreamBlock": Fused("flux.single_block", ("x",)),
    "comfy.ldm.qwen_image.model.QwenImageTransformerBlock": Fused(
        "qwen_image.block", ("encoder_hidden_states", "hidden_states")
    ),
    "comfy.ldm.lumina.model.JointTransformerBlock": Fused("z_image.block", ("x",)),
    "comfy.ldm.wan.model.WanAttentionBlock": Fused("wan.block", ("x",), 0.75),
    "comfy.ldm.lightricks.model.BasicTransformerBlock": Fused("ltx.video_block", ("x",), 0.75),
    "comfy.ldm.lightricks.av_model.BasicAVTransformerBlock": Fused("ltx.audio_video_block", ("x",)),
    "comfy.ldm.minimax.model.DiTBlock": Fused("minimax_h3.block", ("x",), overrides=(("attention", "attn"),)),
    "comfy.ldm.modules.attention.BasicTransformerBlock": Fused("sdxl.block", ("x",)),
}
