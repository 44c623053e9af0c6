"""For some text encoders, ComfyUI expects the tokenizer inside the model file. An encoder that does is one row."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import W6A8Error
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


_TENSOR = re.compile(rf"(^|[._])({'|'.join(row.tensor for row in TOKENIZERS)})$")


def is_tokenizer(name: str) -> bool:
    return bool(_TENSOR.search(name))


def _as_bytes(name: str, entry: Entry) -> Tensor:
    values = entry.read().flatten()
    if values.dtype == torch.int8:
        return values.view(torch.uint8)
    octets = values.to(torch.uint8)
    if entry.origin or not torch.equal(octets.to(values.dtype), values):  # with an origin, it was quantized
        raise W6A8Error(
            f"its tokenizer {name} was rounded or is damaged: its values are not the bytes of a file",
            "Convert the encoder's original safetensors version instead",
        )
    return octets


def restore_bytes(source: Source) -> None:
    """GGUF has no unsigned bytes, so converters write a tokenizer as one wider number for each. ComfyUI reads bytes."""
    for name, entry in source.tensors.items():
        if is_tokenizer(name) and entry.spec.dtype != torch.uint8:
            source.tensors[name] = replace(Entry.of(_as_bytes(name, entry)), packed_share=entry.spec.dtype.itemsize)
            source.native = False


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
