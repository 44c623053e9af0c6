"""Foreign names of models that ComfyUI runs. A naming is one row of `NAMINGS`, with its rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

Change = Callable[[Tensor], Tensor]


class Rule(NamedTuple):
    """Tensors whose names start with `old` get `new` instead. # is a block's number, and the longest `old` wins."""

    new: str
    old: tuple[str, ...]  # several are joined, row after row
    change: Change | None = None


class Naming(NamedTuple):
    name: str
    signature: tuple[str, ...]  # tensors that only such a model has together
    rules: Callable[[set[str]], list[Rule]]  # given the names of its tensors
    complete: bool = True  # a tensor that no rule names is an error, rather than keeping its name
    prefixed: bool = True  # it may come under the prefix of a checkpoint


def _rules(table: Mapping[str, str], old: str = "", new: str = "") -> list[Rule]:
    """From old names, with spaces between those that are joined, to new names, each under a prefix."""
    return [Rule(new + to, tuple(old + name for name in names.split())) for names, to in table.items()]


def _swap_halves(tensor: Tensor) -> Tensor:
    """diffusers puts the scale of a final modulation before its shift."""
    return tensor.roll(len(tensor) // 2, 0)


def _mlp(old: str, new: str, first: str = "0", second: str = "2") -> dict[str, str]:
    return {f"{old}.linear_1": f"{new}.{first}", f"{old}.linear_2": f"{new}.{second}"}


def _ff(old: str, new: str, first: str = "0", second: str = "2") -> dict[str, str]:
    return {f"{old}.net.0.proj": f"{new}.{first}", f"{old}.net.2": f"{new}.{second}"}


def _count(names: set[str], prefix: str) -> int:
    return len({match[1] for name in names if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})


_QKV = "attn.to_q attn.to_k attn.to_v"
_ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_FINAL = [Rule("final_layer.adaLN_modulation.1", ("norm_out.linear",), _swap_halves)]


def _flux(names: set[str]) -> list[Rule]:
    layers = ("in_layer", "out_layer")
    top = {"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"}
    top |= _mlp("time_text_embed.text_embedder", "vector_in", *layers)
    for embed in ("time_text_embed", "time_guidance_embed"):
        top |= _mlp(f"{embed}.timestep_embedder", "time_in", *layers)
        top |= _mlp(f"{embed}.guidance_embedder", "guidance_in", *layers)
    for shared in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation"):
        top[f"{shared}.linear"] = f"{shared}.lin"  # Flux.2
    guide = "distilled_guidance_layer"  # Chroma
    top |= {guide: guide} | _mlp(f"{guide}.layers.#", f"{guide}.layers.#", *layers)
    double = {
        _QKV: "img_attn.qkv", "attn.to_out.0": "img_attn.proj", "norm1.linear": "img_mod.lin",
        _ADDED_QKV: "txt_attn.qkv", "attn.to_add_out": "txt_attn.proj", "norm1_context.linear": "txt_mod.lin",
        "attn.norm_q": "img_attn.norm.query_norm", "attn.norm_added_q": "txt_attn.norm.query_norm",
        "attn.norm_k": "img_attn.norm.key_norm", "attn.norm_added_k": "txt_attn.norm.key_norm",
        "ff.linear_in": "img_mlp.0", "ff_context.linear_in": "txt_mlp.0",
        "ff.linear_out": "img_mlp.2", "ff_context.linear_out": "txt_mlp.2",
        **_ff("ff", "img_mlp"), **_ff("ff_context", "txt_mlp"),
    }  # fmt: skip
    single = {
        f"{_QKV} proj_mlp": "linear1", "attn.to_qkv_mlp_proj": "linear1", "proj_out": "linear2",
        "attn.to_out": "linear2", "norm.linear": "modulation.lin",
        "attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm",
    }  # fmt: skip
    blocks = _rules(double, "transformer_blocks.#.", "double_blocks.#.")
    return _rules(top) + _FINAL + blocks + _rules(single, "single_transformer_blocks.#.", "single_blocks.#.")


def _hunyuan(names: set[str]) -> list[Rule]:
    text = {"proj_in": "input_embedder"}
    for old, new in (("timestep", "t"), ("text", "c")):
        text |= _mlp(f"time_text_embed.{old}_embedder", f"{new}_embedder", "in_layer", "out_layer")
    refiner = {_QKV: "self_attn.qkv", "attn.to_out.0": "self_attn.proj", "norm_out.linear": "adaLN_modulation.1"}
    refiner |= {"norm1": "norm1", "norm2": "norm2"} | _ff("ff", "mlp")
    blocks = "context_embedder.token_refiner.refiner_blocks.#.", "txt_in.individual_token_refiner.blocks.#."
    return _flux(names) + _rules(text, "context_embedder.", "txt_in.") + _rules(refiner, *blocks)


def _ltx(names: set[str]) -> list[Rule]:
    top = {name: name for name in ("caption_projection", "proj_out", "scale_shift_table")}
    block = {name: name for name in ("attn1", "attn2", "ff", "scale_shift_table")}
    block |= {f"{attention}.norm_{x}": f"{attention}.{x}_norm" for attention in ("attn1", "attn2") for x in "qk"}
    top |= {"proj_in": "patchify_proj", "time_embed": "adaln_single"}
    return _rules(top) + _rules(block, "transformer_blocks.#.", "transformer_blocks.#.")


def _sd3(names: set[str]) -> list[Rule]:
    top = {
        "pos_embed.proj": "x_embedder.proj", "pos_embed.pos_embed": "pos_embed",
        "context_embedder": "context_embedder", "proj_out": "final_layer.linear",
        **_mlp("time_text_embed.timestep_embedder", "t_embedder.mlp"),
        **_mlp("time_text_embed.text_embedder", "y_embedder.mlp"),
    }  # fmt: skip
    block = {
        _ADDED_QKV: "context_block.attn.qkv", "attn.to_add_out": "context_block.attn.proj",
        "attn.norm_added_q": "context_block.attn.ln_q", "attn.norm_added_k": "context_block.attn.ln_k",
        "norm1.linear": "x_block.adaLN_modulation.1", "norm1_context.linear": "context_block.adaLN_modulation.1",
        **_ff("ff", "x_block.mlp", "fc1", "fc2"), **_ff("ff_context", "context_block.mlp", "fc1", "fc2"),
    }  # fmt: skip
    for attention in ("attn", "attn2"):
        parts = {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}
        block |= {f"{attention}.{old}": f"x_block.{attention}.{new}" for old, new in parts.items()}
        block[_QKV.replace("attn", attention)] = f"x_block.{attention}.qkv"
    last = _count(names, "transformer_blocks") - 1  # its text stream ends in a final modulation
    ending = Rule(
        f"joint_blocks.{last}.context_block.adaLN_modulation.1",
        (f"transformer_blocks.{last}.norm1_context.linear",),
        _swap_halves,
    )
    return [*_rules(top), *_FINAL, ending, *_rules(block, "transformer_blocks.#.", "joint_blocks.#.")]


def _auraflow(names: set[str]) -> list[Rule]:
    def stream(attention: str, ff: str, mlp: str) -> dict[str, str]:
        projections = {f"attn.to_{x}": f"attn.{attention}{x[0]}" for x in ("q", "k", "v", "out.0")}
        return projections | _mlp(ff, mlp, "c_fc1", "c_fc2") | {f"{ff}.out_projection": f"{mlp}.c_proj"}

    top = {
        "pos_embed.pos_embed": "positional_encoding", "pos_embed.proj": "init_x_linear", "proj_out": "final_linear",
        "register_tokens": "register_tokens", "context_embedder": "cond_seq_linear",
        **_mlp("time_step_proj", "t_embedder.mlp"),
    }  # fmt: skip
    double = stream("w1", "ff_context", "mlpC") | stream("w2", "ff", "mlpX")
    double |= {f"attn.add_{x}_proj": f"attn.w1{x}" for x in "qkv"} | {"attn.to_add_out": "attn.w1o"}
    double |= {"norm1.linear": "modX.1", "norm1_context.linear": "modC.1"}
    single = stream("w1", "ff", "mlp") | {"norm1.linear": "modCX.1"}
    return [
        *_rules(top),
        Rule("modF.1", ("norm_out.linear",), _swap_halves),
        *_rules(double, "joint_transformer_blocks.#.", "double_layers.#."),
        *_rules(single, "single_transformer_blocks.#.", "single_layers.#."),
    ]


def _pixart(names: set[str]) -> list[Rule]:
    top = {
        "pos_embed.proj": "x_embedder.proj", "adaln_single.linear": "t_block.1", "proj_out": "final_layer.linear",
        "scale_shift_table": "final_layer.scale_shift_table",
        "caption_projection.y_embedding": "y_embedder.y_embedding",
        **_mlp("caption_projection", "y_embedder.y_proj", "fc1", "fc2"),
    }  # fmt: skip
    for old, new in (("timestep", "t"), ("resolution", "csize"), ("aspect_ratio", "ar")):
        top |= _mlp(f"adaln_single.emb.{old}_embedder", f"{new}_embedder.mlp")
    block = {
        _QKV.replace("attn", "attn1"): "attn.qkv", "attn1.to_out.0": "attn.proj",
        "attn2.to_q": "cross_attn.q_linear", "attn2.to_k attn2.to_v": "cross_attn.kv_linear",
        "attn2.to_out.0": "cross_attn.proj", "scale_shift_table": "scale_shift_table",
        **_ff("ff", "mlp", "fc1", "fc2"),
    }  # fmt: skip
    return _rules(top) + _rules(block, "transformer_blocks.#.", "blocks.#.")


def _z_image(names: set[str]) -> list[Rule]:
    rules = _rules({"all_x_embedder.2-1": "x_embedder", "all_final_layer.2-1": "final_layer"})
    attention = {"to_q to_k to_v": "qkv", "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
    for stack in ("layers", "noise_refiner", "context_refiner"):
        rules += _rules(attention, f"{stack}.#.attention.", f"{stack}.#.attention.")
    return rules


def _wan(names: set[str]) -> list[Rule]:
    image = "condition_embedder.image_embedder"
    top = {
        "patch_embedding": "patch_embedding", "vace_patch_embedding": "vace_patch_embedding",
        "condition_embedder.time_proj": "time_projection.1", "proj_out": "head.head",
        "scale_shift_table": "head.modulation", f"{image}.pos_embed": "img_emb.emb_pos",
        f"{image}.norm1": "img_emb.proj.0", f"{image}.norm2": "img_emb.proj.4",
        **_ff(f"{image}.ff", "img_emb.proj", "1", "3"),
        **_mlp("condition_embedder.time_embedder", "time_embedding"),
        **_mlp("condition_embedder.text_embedder", "text_embedding"),
    }  # fmt: skip
    attention = {f"to_{x}": x[0] for x in ("q", "k", "v", "out.0")} | {"norm_q": "norm_q", "norm_k": "norm_k"}
    attention |= {"add_k_proj": "k_img", "add_v_proj": "v_img", "norm_added_k": "norm_k_img"}
    block = {"scale_shift_table": "modulation", "norm2": "norm3", "proj_in": "before_proj", "proj_out": "after_proj"}
    rules = _rules(top)
    for stack in ("blocks.#.", "vace_blocks.#."):
        rules += _rules(block | _ff("ffn", "ffn"), stack, stack)
        rules += _rules(attention, f"{stack}attn1.", f"{stack}self_attn.")
        rules += _rules(attention, f"{stack}attn2.", f"{stack}cross_attn.")
    return rules


def _unet(names: set[str]) -> list[Rule]:
    table = {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}
    table |= _mlp("time_embedding", "time_embed") | {"mid_block.attentions.0": "middle_block.1"}
    table |= _mlp("add_embedding", "label_emb.0") | _mlp("class_embedding", "label_emb.0")
    resnets = {"mid_block.resnets.0": "middle_block.0", "mid_block.resnets.1": "middle_block.2"}
    for way, stack, index in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level in (f"{way}_blocks.{number}" for number in range(_count(names, f"{way}_blocks"))):
            for step in range(_count(names, f"{level}.resnets")):
                resnets[f"{level}.resnets.{step}"] = f"{stack}.{index}.0"
                table[f"{level}.attentions.{step}"] = f"{stack}.{index}.1"
                index += 1
            if way == "down":
                table[f"{level}.downsamplers.0.conv"] = f"{stack}.{index}.0.op"
                index += 1
            else:
                table[f"{level}.upsamplers.0"] = (
                    f"{stack}.{index - 1}.{2 if _count(names, f'{level}.attentions') else 1}"
                )
    resnet = {
        "norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection",
    }  # fmt: skip
    return _rules(table) + [rule for old, new in resnets.items() for rule in _rules(resnet, f"{old}.", f"{new}.")]


def _third(index: int, tensor: Tensor) -> Tensor:
    return tensor.unflatten(0, (3, -1))[index]


def _open_clip(names: set[str]) -> list[Rule]:
    old, new = "transformer.resblocks.#.", "text_model.encoder.layers.#."
    top = {
        "positional_embedding": "embeddings.position_embedding.weight",
        "token_embedding": "embeddings.token_embedding",
        "ln_final": "final_layer_norm",
    }
    block = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    rules = _rules(top, "", "text_model.") + _rules(block | {"attn.out_proj": "self_attn.out_proj"}, old, new)
    if "text_projection" in names:
        rules.append(Rule("text_projection.weight", ("text_projection",), Tensor.t))
    return rules + [
        Rule(f"{new}self_attn.{x}_proj.{part}", (f"{old}attn.in_proj_{part}",), partial(_third, index))
        for index, x in enumerate("qkv")
        for part in ("weight", "bias")
    ]


def _gpt_oss(names: set[str]) -> list[Rule]:
    def banks() -> Iterator[Rule]:
        # Without MXFP4, transformers stores each bank as a bare [experts, K, N] parameter.
        for bank in ("layers.#.mlp.experts.gate_up_proj", "layers.#.mlp.experts.down_proj"):
            if f"model.{bank}".replace("#", "0") in names:
                yield Rule(f"{bank}.weight", (f"model.{bank}",), lambda weight: weight.transpose(1, 2))
                yield Rule(f"{bank}.bias", (f"model.{bank}_bias",))

    return [Rule("", ("model",)), *banks()]


def _moved(table: Mapping[str, str]) -> Callable[[set[str]], list[Rule]]:
    return lambda names: _rules(table)


_BARE = {name: f"model.{name}" for name in ("embed_tokens", "layers", "norm")}
_WRAPPED = {"language_model.model": "model", "language_model.lm_head": "lm_head", "vision_tower": ""}
_text_encoder = partial(Naming, complete=False, prefixed=False)

# The first row that matches wins.
NAMINGS = (
    Naming("diffusers AuraFlow", ("joint_transformer_blocks.0.attn.add_k_proj.weight",), _auraflow),
    Naming("diffusers PixArt", ("adaln_single.linear.weight", "pos_embed.proj.weight"), _pixart),
    Naming("diffusers Z-Image", ("noise_refiner.0.attention.norm_k.weight",), _z_image, complete=False),
    Naming("diffusers Flux", ("x_embedder.weight", "transformer_blocks.0.attn.add_q_proj.weight"), _flux),
    Naming("diffusers SD3", ("pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"), _sd3),
    Naming("diffusers Wan", ("condition_embedder.time_proj.weight", "blocks.0.attn1.to_q.weight"), _wan),
    Naming("diffusers LTX", ("proj_in.weight", "time_embed.linear.weight", "scale_shift_table"), _ltx),
    Naming("diffusers HunyuanVideo", ("context_embedder.token_refiner.refiner_blocks.0.norm1.weight",), _hunyuan),
    Naming("diffusers UNet", ("time_embedding.linear_1.weight", "up_blocks.0.resnets.0.conv1.weight"), _unet),
    _text_encoder("OpenCLIP", ("transformer.resblocks.0.attn.in_proj_weight",), _open_clip),
    _text_encoder("transformers GPT-OSS", ("model.layers.0.self_attn.sinks",), _gpt_oss),
    _text_encoder("transformers", ("embed_tokens.weight", "layers.0.mlp.gate_proj.weight"), _moved(_BARE)),
    _text_encoder("transformers", ("language_model.model.embed_tokens.weight",), _moved(_WRAPPED)),
)
