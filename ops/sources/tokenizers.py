"""For some text encoders, ComfyUI expects the tokenizer inside the model file. An encoder that does is one row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .base import Entry, Source
from .side_files import beside, refuse_stand_ins

_NORM = "model.layers.0.post_attention_layernorm.weight"
_GEMMA = "model.layers.0.post_feedforward_layernorm.weight"


class Tokenizer(NamedTuple):
    tensor: str
    file: str
    is_needed: Callable[[Mapping[str, Entry]], bool]


def _is_mistral(tensors: Mapping[str, Entry]) -> bool:
    embedding = tensors.get("model.embed_tokens.weight")
    return _NORM in tensors and embedding is not None and embedding.spec.shape[:1] == (131_072,)


# The first row that matches wins: Gemma 4, GPT-OSS, Gemma 2 and 3, UMT5, Mistral.
TOKENIZERS = (
    Tokenizer("tokenizer_json", "tokenizer.json", lambda t: _GEMMA in t and "model.layers.0.layer_scalar" in t),
    Tokenizer("tokenizer_json", "tokenizer.json", lambda t: "layers.0.self_attn.sinks" in t),
    Tokenizer("spiece_model", "tokenizer.model", lambda t: _GEMMA in t),
    Tokenizer(
        "spiece_model",
        "spiece.model",
        lambda t: "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight" in t,
    ),
    Tokenizer("tekken_model", "tekken.json", _is_mistral),
)


def needed_by(source: Source) -> Tokenizer | None:
    """The tokenizer that ComfyUI needs and the source lacks."""
    if any(row.tensor in source.tensors for row in TOKENIZERS):
        return None
    return next((row for row in TOKENIZERS if row.is_needed(source.tensors)), None)


def embed(source: Source) -> None:
    if not (needed := needed_by(source)):
        return
    model = source.files[0]
    # A diffusers pipeline keeps the tokenizer of text_encoder_2 in tokenizer_2.
    sibling = model.absolute().parent.name.replace("text_encoder", "tokenizer")
    if path := beside(model, needed.file) or beside(model, f"../{sibling}/{needed.file}"):
        source.add_file(path)
        refuse_stand_ins(path)
        source.tensors[needed.tensor] = Entry.of_bytes(path.read_bytes())
        source.native = False
    else:
        source.notes.append(
            f"ComfyUI needs this encoder's tokenizer inside the file. Put its {needed.file} beside the source."
        )
