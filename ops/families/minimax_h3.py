"""MiniMax-H3, and the one VAE in which ComfyUI looks for quantized layers."""

from .family import Family, Memory

MINIMAX_H3 = Family(
    "MiniMax-H3",
    r"video_patch_proj\.weight",
    int8=r"token_refiner\.",
    needs="audio_patch_proj.weight condition_proj.weight final_layer.video_out.weight final_layer.audio_out.weight "
    "blocks.0.attn.q_norm.weight blocks.0.attn.qkv_proj.weight blocks.0.mlp.fc1.weight rope.inv_freq",
    memory=(Memory(0.114 * 32, pixels=16, frames=4),),
    columns_read="condition_proj time_embedder.proj_in",
    rows_read="final_layer.video_out final_layer.audio_out",
    config_overrules={"condition_proj": "text_dim", "time_embedder.proj_in": "timestep_input_dim"},
)
VAE = Family("MiniMax-H3 VAE", r"decoder\.transformer_blocks\.0\.scale1")
