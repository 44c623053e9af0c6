"""Families of which little need be known. Those with no signature convert by the general rule."""

from .family import Family, Memory
from .naming import QKV, Naming, Rule, ff, mlp, renames, swap_halves


def _auraflow(names: set[str]) -> list[Rule]:
    def stream(attention: str, old: str, new: str) -> dict[str, str]:
        projections = {f"attn.to_{x}": f"attn.{attention}{x[0]}" for x in ("q", "k", "v", "out.0")}
        return projections | mlp(old, new, "c_fc1", "c_fc2") | {f"{old}.out_projection": f"{new}.c_proj"}

    top = {
        "pos_embed.pos_embed": "positional_encoding", "pos_embed.proj": "init_x_linear", "proj_out": "final_linear",
        "register_tokens": "register_tokens", "context_embedder": "cond_seq_linear",
        **mlp("time_step_proj", "t_embedder.mlp"),
    }  # fmt: skip
    double = stream("w1", "ff_context", "mlpC") | stream("w2", "ff", "mlpX")
    double |= {f"attn.add_{x}_proj": f"attn.w1{x}" for x in "qkv"} | {"attn.to_add_out": "attn.w1o"}
    double |= {"norm1.linear": "modX.1", "norm1_context.linear": "modC.1"}
    single = stream("w1", "ff", "mlp") | {"norm1.linear": "modCX.1"}
    return [
        *renames(top),
        Rule("modF.1", ("norm_out.linear",), swap_halves),
        *renames(double, "joint_transformer_blocks.#.", "double_layers.#."),
        *renames(single, "single_transformer_blocks.#.", "single_layers.#."),
    ]


def _pixart(names: set[str]) -> list[Rule]:
    top = {
        "pos_embed.proj": "x_embedder.proj", "adaln_single.linear": "t_block.1", "proj_out": "final_layer.linear",
        "scale_shift_table": "final_layer.scale_shift_table",
        "caption_projection.y_embedding": "y_embedder.y_embedding",
        **mlp("caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
    }  # fmt: skip
    for old, new in (("timestep", "t"), ("resolution", "csize"), ("aspect_ratio", "ar")):
        top |= mlp(f"adaln_single.emb.{old}_embedder", f"{new}_embedder.mlp")
    block = {
        QKV.replace("attn", "attn1"): "attn.qkv", "attn1.to_out.0": "attn.proj",
        "attn2.to_q": "cross_attn.q_linear", "attn2.to_k attn2.to_v": "cross_attn.kv_linear",
        "attn2.to_out.0": "cross_attn.proj", "scale_shift_table": "scale_shift_table",
        **ff("ff", "mlp", "fc1", "fc2"),
    }  # fmt: skip
    return renames(top) + renames(block, "transformer_blocks.#.", "blocks.#.")


FAMILIES = (
    Family(
        "Krea2",
        r"txtfusion\.projector\.weight",
        keep=r"txtfusion\.",
        needs="first.weight blocks.0.attn.wq.weight blocks.0.attn.wk.weight txtfusion.layerwise_blocks.0.prenorm.scale",
        memory=(Memory(2.2),),
        columns_read="first txtfusion.projector",
    ),
    Family(
        "Anima",
        r"llm_adapter\.blocks\.0\.cross_attn\.q_proj\.weight",
        keep=r"llm_adapter\.",  # it is small, and other programs move it into the text encoder
        int8=r"(?<!llm_adapter\.)blocks\.(0\.|\d+\.adaln_modulation)",
        needs="x_embedder.proj.1.weight blocks.0.mlp.layer1.weight final_layer.linear.weight",
        memory=(Memory(0.95),),
    ),
    Family(
        "Ideogram 4",
        r"embed_image_indicator\.weight",
        needs="input_proj.weight t_embedding.mlp_in.weight final_layer.linear.weight",
        memory=(Memory(11.6, pixels=16),),
        columns_read="input_proj",
    ),
    Family("MOSS-Image", r"shared_block_modulation\.weight", keep=r"text_embedder\."),
    Family(
        "AuraFlow",
        columns_read="cond_seq_linear",
        namings=(Naming("diffusers AuraFlow", "joint_transformer_blocks.0.attn.add_k_proj.weight", _auraflow),),
    ),
    Family(
        "PixArt", namings=(Naming("diffusers PixArt", "adaln_single.linear.weight pos_embed.proj.weight", _pixart),)
    ),
    Family(
        "Stable Audio",
        columns_read="to_global_embed.0 to_cond_embed.0 transformer.project_in layers.0.self_attn.to_qkv "
        "layers.0.to_local_embed.0",
        plain=r"(^|\.)conditioner\.conditioners\.",
    ),
    Family(
        "CogVideoX", columns_read="patch_embed.proj patch_embed.text_proj ofs_embedding_linear_1 blocks.0.norm1.linear"
    ),
    Family("Cascade B", columns_read="down_blocks.1.0.channelwise.0"),
    Family("Cosmos", columns_read="x_embedder.proj.1"),
    Family("Depth Anything", columns_read="cam_dec.fc_t"),
    Family("Hunyuan3D", columns_read="latent_in cond_in x_embedder"),
    Family("HunyuanDiT", columns_read="extra_embedder.0"),
    Family("Kandinsky", columns_read="visual_embeddings.in_layer"),
    Family("Lens, Mage-Flow", columns_read="img_in txt_in", rows_read="proj_out"),
    Family("PiD", rows_read="lq_proj.gate_modules.0.content_proj", split=r"pixel_blocks\.\d+\.adaLN_modulation\.0$"),
)
