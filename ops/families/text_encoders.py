"""CLIP, T5, and the language models that serve as text encoders."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor

from .family import Family, Tokenizer
from .naming import Naming, Rule, renames

_BARE = renames({name: f"model.{name}" for name in ("embed_tokens", "layers", "norm")})
_WRAPPED = renames({"language_model.model": "model", "language_model.lm_head": "lm_head", "vision_tower": ""})
_GEMMA = "model.layers.0.post_feedforward_layernorm.weight"
_GEMMA_4 = "model.layers.0.layer_scalar"
_UMT5 = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"
_naming = partial(Naming, complete=False, prefixed=False)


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
    rules = renames(top, "", "text_model.") + renames(block | {"attn.out_proj": "self_attn.out_proj"}, old, new)
    if "text_projection" in names:
        rules.append(Rule("text_projection.weight", ("text_projection",), Tensor.t))
    return rules + [
        Rule(f"{new}self_attn.{x}_proj.{part}", (f"{old}attn.in_proj_{part}",), partial(_third, index))
        for index, x in enumerate("qkv")
        for part in ("weight", "bias")
    ]


def _gpt_oss(names: set[str]) -> list[Rule]:
    rules = [Rule("", ("model",))]
    # Without MXFP4, transformers stores each bank as a bare [experts, K, N] parameter.
    for bank in ("layers.#.mlp.experts.gate_up_proj", "layers.#.mlp.experts.down_proj"):
        if f"model.{bank}".replace("#", "0") in names:
            rules.append(Rule(f"{bank}.weight", (f"model.{bank}",), lambda weight: weight.transpose(1, 2)))
            rules.append(Rule(f"{bank}.bias", (f"model.{bank}_bias",)))
    return rules


def _is_mistral(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    tokens = shapes.get("model.embed_tokens.weight", ())[:1]
    return "model.layers.0.post_attention_layernorm.weight" in shapes and tokens == (131_072,)


CLIP = Family(
    "CLIP",
    r"(text_model\.encoder\.layers\.0\.mlp\.fc1|transformer\.resblocks\.0\.ln_1)\.weight",
    is_text_encoder=True,
    split=r"transformer\.resblocks\.",
    namings=(_naming("OpenCLIP", "transformer.resblocks.0.attn.in_proj_weight", _open_clip),),
)
T5 = Family(
    "T5/UMT5",
    r"encoder\.block\.0\.layer\.0\.SelfAttention\.k\.weight",
    is_text_encoder=True,
    tokenizers=(Tokenizer("spiece_model", "spiece.model", lambda shapes: _UMT5 in shapes),),
)
GPT_OSS = Family(
    "gpt-oss",
    r"layers\.0\.self_attn\.sinks",
    is_text_encoder=True,
    namings=(_naming("transformers GPT-OSS", "model.layers.0.self_attn.sinks", _gpt_oss),),
    tokenizers=(Tokenizer("tokenizer_json", "tokenizer.json", lambda shapes: "layers.0.self_attn.sinks" in shapes),),
)
MING = Family("Ming", r"thinker\.layers\.0\.attention\.query_key_value\.weight", is_text_encoder=True)
LLAMA = Family(
    "Llama/Qwen/Gemma",
    r"model\.(language_model\.)?layers\.0\.post_attention_layernorm\.weight",
    keep=r"per_layer_",
    is_text_encoder=True,
    namings=(
        _naming("transformers", "embed_tokens.weight layers.0.mlp.gate_proj.weight", lambda names: _BARE),
        _naming("transformers", "language_model.model.embed_tokens.weight", lambda names: _WRAPPED),
    ),
    tokenizers=(
        Tokenizer("tokenizer_json", "tokenizer.json", lambda shapes: shapes.keys() >= {_GEMMA, _GEMMA_4}),
        Tokenizer("spiece_model", "tokenizer.model", lambda shapes: _GEMMA in shapes),
        Tokenizer("tekken_model", "tekken.json", _is_mistral),
    ),
)
