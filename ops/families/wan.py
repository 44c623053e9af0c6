"""Wan 2.1 and 2.2, with VACE."""

from .family import Family, Memory
from .naming import Naming, Rule, ff, mlp, renames


def _diffusers(names: set[str]) -> list[Rule]:
    image = "condition_embedder.image_embedder"
    top = {
        "patch_embedding": "patch_embedding", "vace_patch_embedding": "vace_patch_embedding",
        "condition_embedder.time_proj": "time_projection.1", "proj_out": "head.head",
        "scale_shift_table": "head.modulation", f"{image}.pos_embed": "img_emb.emb_pos",
        f"{image}.norm1": "img_emb.proj.0", f"{image}.norm2": "img_emb.proj.4",
        **ff(f"{image}.ff", "img_emb.proj", "1", "3"),
        **mlp("condition_embedder.time_embedder", "time_embedding"),
        **mlp("condition_embedder.text_embedder", "text_embedding"),
    }  # fmt: skip
    attention = {f"to_{x}": x[0] for x in ("q", "k", "v", "out.0")} | {"norm_q": "norm_q", "norm_k": "norm_k"}
    attention |= {"add_k_proj": "k_img", "add_v_proj": "v_img", "norm_added_k": "norm_k_img"}
    block = {"scale_shift_table": "modulation", "norm2": "norm3", "proj_in": "before_proj", "proj_out": "after_proj"}
    rules = renames(top)
    for stack in ("blocks.#.", "vace_blocks.#."):
        rules += renames(block | ff("ffn", "ffn"), stack, stack)
        rules += renames(attention, f"{stack}attn1.", f"{stack}self_attn.")
        rules += renames(attention, f"{stack}attn2.", f"{stack}cross_attn.")
    return rules


_MEMORY = Memory(1 / 2222, frames=4, width_of="head.head.weight", fused_share=0.75)

WAN = Family(
    "Wan",
    r"head\.modulation",
    keep=r"music_encoder|face_encoder|motion_encoder",
    int8=r"face_adapter\.|audio_injector\.",
    needs="patch_embedding.weight text_embedding.0.weight time_embedding.0.weight blocks.0.ffn.0.weight "
    "head.head.weight",
    memory=(_MEMORY._replace(pixels=16, marked_by=("head.head.weight", 192)), _MEMORY),  # 2.2's 5B, and the rest
    rows_read="head.head",
    namings=(Naming("diffusers Wan", "condition_embedder.time_proj.weight blocks.0.attn1.to_q.weight", _diffusers),),
)
