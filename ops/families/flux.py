"""Flux, and the models that are made of its blocks."""

from .family import Family, Memory
from .naming import ADDED_QKV, FINAL, QKV, Naming, Rule, ff, mlp, renames

_REFINER = "context_embedder.token_refiner.refiner_blocks"


def _diffusers(names: set[str]) -> list[Rule]:
    layers = ("in_layer", "out_layer")
    top = {"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"}
    top |= mlp("time_text_embed.text_embedder", "vector_in", *layers)
    for embed in ("time_text_embed", "time_guidance_embed"):
        top |= mlp(f"{embed}.timestep_embedder", "time_in", *layers)
        top |= mlp(f"{embed}.guidance_embedder", "guidance_in", *layers)
    for shared in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"):
        top[f"{shared}.linear"] = f"{shared}.lin"  # Flux.2
    guide = "distilled_guidance_layer"  # Chroma
    top |= {guide: guide} | mlp(f"{guide}.layers.#", f"{guide}.layers.#", *layers)
    double = {
        QKV: "img_attn.qkv", "attn.to_out.0": "img_attn.proj", "norm1.linear": "img_mod.lin",
        ADDED_QKV: "txt_attn.qkv", "attn.to_add_out": "txt_attn.proj", "norm1_context.linear": "txt_mod.lin",
        "attn.norm_q": "img_attn.norm.query_norm", "attn.norm_added_q": "txt_attn.norm.query_norm",
        "attn.norm_k": "img_attn.norm.key_norm", "attn.norm_added_k": "txt_attn.norm.key_norm",
        "ff.linear_in": "img_mlp.0", "ff_context.linear_in": "txt_mlp.0",
        "ff.linear_out": "img_mlp.2", "ff_context.linear_out": "txt_mlp.2",
        **ff("ff", "img_mlp"), **ff("ff_context", "txt_mlp"),
    }  # fmt: skip
    single = {
        f"{QKV} proj_mlp": "linear1", "attn.to_qkv_mlp_proj": "linear1", "proj_out": "linear2",
        "attn.to_out": "linear2", "norm.linear": "modulation.lin",
        "attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm",
    }  # fmt: skip
    blocks = renames(double, "transformer_blocks.#.", "double_blocks.#.")
    return renames(top) + FINAL + blocks + renames(single, "single_transformer_blocks.#.", "single_blocks.#.")


def _diffusers_hunyuan(names: set[str]) -> list[Rule]:
    text = {"proj_in": "input_embedder"}
    for old, new in (("timestep", "t"), ("text", "c")):
        text |= mlp(f"time_text_embed.{old}_embedder", f"{new}_embedder", "in_layer", "out_layer")
    refiner = {QKV: "self_attn.qkv", "attn.to_out.0": "self_attn.proj", "norm_out.linear": "adaLN_modulation.1"}
    refiner |= {"norm1": "norm1", "norm2": "norm2"} | ff("ff", "mlp")
    blocks = f"{_REFINER}.#.", "txt_in.individual_token_refiner.blocks.#."
    return _diffusers(names) + renames(text, "context_embedder.", "txt_in.") + renames(refiner, *blocks)


_INPUTS = "img_in.weight txt_in.weight time_in.in_layer.weight"

FLUX_1 = Family(
    "Flux.1",
    r"double_blocks\.0\.img_attn\.norm\.key_norm\.(weight|scale)",
    needs=_INPUTS,
    memory=(Memory(3.1),),
    columns_read="img_in txt_in vector_in.in_layer",
    namings=(Naming("diffusers Flux", "x_embedder.weight transformer_blocks.0.attn.add_q_proj.weight", _diffusers),),
)
FLUX_2 = Family(
    "Flux.2",
    r"double_stream_modulation_img\.lin\.weight",
    keep=r"stream_modulation",
    needs=_INPUTS,
    memory=(Memory(12.4 / 2604, pixels=16, width_of="double_blocks.0.img_attn.qkv.weight"),),
)
FLUX_3 = Family("FLUX.3", r"single_stream_modulations\.txt\.lin\.weight")
CHROMA = Family(
    "Chroma",
    r"distilled_guidance_layer\.(0\.)?norms\.0\.(weight|scale)",
    keep=r"distilled_guidance_layer|nerf_",
    needs="txt_in.weight distilled_guidance_layer.in_proj.weight distilled_guidance_layer.out_proj.weight",
    memory=(Memory(3.2),),
)
HUNYUAN_VIDEO = Family(
    "HunyuanVideo",
    r"txt_in\.individual_token_refiner\.blocks\.0\.norm1\.weight",
    keep=r"txt_in\.|byt5_in|vision_in",
    int8=r"individual_token_refiner\.",
    needs="img_in.proj.weight txt_in.input_embedder.weight time_in.in_layer.weight final_layer.linear.weight",
    memory=(Memory(1.8, frames=4),),
    columns_read="txt_in.input_embedder",
    namings=(Naming("diffusers HunyuanVideo", f"{_REFINER}.0.norm1.weight", _diffusers_hunyuan),),
)
