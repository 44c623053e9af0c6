"""LTX-Video and LTX-2."""

from .family import Family, Memory
from .naming import Naming, Rule, renames


def _diffusers(names: set[str]) -> list[Rule]:
    top = {name: name for name in ("caption_projection", "proj_out", "scale_shift_table")}
    block = {name: name for name in ("attn1", "attn2", "ff", "scale_shift_table")}
    block |= {f"{attention}.norm_{x}": f"{attention}.{x}_norm" for attention in ("attn1", "attn2") for x in "qk"}
    top |= {"proj_in": "patchify_proj", "time_embed": "adaln_single"}
    return renames(top) + renames(block, "transformer_blocks.#.", "transformer_blocks.#.")


LTX = Family(
    "LTX",
    r"patchify_proj\.weight",
    keep=r"adaln_single|connector|to_gate_logits",
    int8=r"_embeddings_connector\.(?!.*to_gate_logits)",
    # Connectors of only two blocks are run by ComfyUI's text encoder, which would take INT8 codes for weights.
    int8_needs="audio_embeddings_connector.transformer_1d_blocks.2.attn1.to_q.bias",
    needs="adaln_single.emb.timestep_embedder.linear_1.bias transformer_blocks.0.attn2.to_k.weight proj_out.weight",
    memory=(
        Memory(0.077 * 128, pixels=32, frames=8, marked_by=("audio_patchify_proj.weight", None)),
        Memory(5.5 / 2048, pixels=32, frames=8, width_of="transformer_blocks.0.attn2.to_k.weight", fused_share=0.75),
    ),
    columns_read="transformer_blocks.0.attn2.to_k",
    config_overrules={"transformer_blocks.0.attn2.to_k": "cross_attention_dim"},
    plain=r"(^|\.)duration_head\.",
    namings=(Naming("diffusers LTX", "proj_in.weight time_embed.linear.weight scale_shift_table", _diffusers),),
)
