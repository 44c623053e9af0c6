"""Text encoders in GGUF: undo what llama.cpp's converter did to their names, weights and tokenizers."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import DOWNLOAD, W6A8Error
from ..formats import Entry, Spec
from ..formats.decoding import DECODED
from . import tokenizers
from .base import Source
from .decoding import library

_USE_SAFETENSORS = "Convert the encoder's safetensors version instead"

_T5 = {"token_embd": "shared", "enc.output_norm": "encoder.final_layer_norm"} | {
    f"enc.blk.#.{old}": f"encoder.block.#.layer.{new}"
    for old, new in {
        **{f"attn_{x}": f"0.SelfAttention.{x}" for x in "qkvo"},
        "attn_norm": "0.layer_norm", "attn_rel_b": "0.SelfAttention.relative_attention_bias",
        "ffn_gate": "1.DenseReluDense.wi_0", "ffn_up": "1.DenseReluDense.wi_1", "ffn_down": "1.DenseReluDense.wo",
        "ffn_norm": "1.layer_norm",
    }.items()
}  # fmt: skip
_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | {
    f"blk.#.{old}": f"model.layers.#.{new}"
    for old, new in {
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
        **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
        **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
        "attn_output": "self_attn.o_proj", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm",
    }.items()
}  # fmt: skip
_GEMMA = _LLAMA | {
    "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "model.layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "model.layers.#.post_feedforward_layernorm",
}
_UNUSED = re.compile(r"rope_\w+\.weight|dec\..*")  # ComfyUI computes the first, and runs no T5 decoder


class Architecture(NamedTuple):
    names: Mapping[str, str]  # llama.cpp's to ComfyUI's, with # for the block
    interleaved: bool = False  # the two halves of each head of q and k were interleaved
    norm_offset: float = 0  # what was added to the weights of the norms


ARCHITECTURES = {
    "t5": Architecture(_T5),
    "t5encoder": Architecture(_T5),
    "llama": Architecture(_LLAMA, interleaved=True),
    "mistral3": Architecture(_LLAMA, interleaved=True),
    "qwen2": Architecture(_LLAMA),
    "qwen3": Architecture(_LLAMA),
    "qwen2vl": Architecture(_LLAMA),
    "qwen3vl": Architecture(_LLAMA),
    "gemma2": Architecture(_GEMMA, norm_offset=1),
    "gemma3": Architecture(_GEMMA, norm_offset=1),
}


def _separate_halves(heads: int, weight: Tensor) -> Tensor:
    return weight.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(weight.shape)


def _restore_values(old: str, entry: Entry, name: str, fields: Mapping[str, Any]) -> Entry:
    architecture, shape = ARCHITECTURES[name], entry.spec.shape
    if architecture.interleaved and (match := re.search(r"\.attn_([qk])\.(weight|bias)", old)):
        heads = fields.get(f"{name}.attention.head_count")
        heads = fields.get(f"{name}.attention.head_count_kv", heads) if match[1] == "k" else heads
        if type(heads) is not int or heads < 1 or not shape or not shape[0] or shape[0] % (2 * heads):
            raise W6A8Error("the header's number of attention heads does not fit it", DOWNLOAD, layer=old)
        return entry.then(partial(_separate_halves, heads))
    if old.endswith("norm.weight"):
        # llama.cpp widened them to float32, and ComfyUI would hold the whole encoder in the type of its norms.
        return entry.then(lambda norm: (norm.float() - architecture.norm_offset).to(DECODED), Spec(shape, DECODED))
    return entry


# The only pieces that text cannot spell. GGUF's own ids may name others: a chat model ends on <end_of_turn>.
_CONTROL = {"unk": ("<unk>",), "bos": ("<bos>", "<s>"), "eos": ("<eos>", "</s>"), "pad": ("<pad>",)}


def _sentencepiece(tokenizer: Mapping[str, Any]) -> bytes:
    schema = library("sentencepiece.sentencepiece_model_pb2", "sentencepiece protobuf", "Rebuilding its tokenizer")
    model, unigram = schema.ModelProto(), tokenizer["model"] == b"t5"
    kinds = tokenizer["token_type"].tolist()
    trainer, normalizer, kind_of = model.trainer_spec, model.normalizer_spec, schema.ModelProto.SentencePiece
    roles = {piece: role for role, pieces in _CONTROL.items() for piece in pieces}
    for token, score, kind in zip(tokenizer["tokens"], tokenizer["scores"].tolist(), kinds, strict=True):
        # GGUF numbers the kinds as sentencepiece does. But llama.cpp calls every special token a control
        # token, and writes the spaces of user-defined ones as plain spaces.
        piece = token.decode()
        if kind in (kind_of.CONTROL, kind_of.UNKNOWN) and (role := roles.get(piece)):
            setattr(trainer, f"{role}_piece", piece)
            kind = kind_of.UNKNOWN if role == "unk" else kind_of.CONTROL
        elif kind in (kind_of.CONTROL, kind_of.USER_DEFINED):
            piece, kind = piece.replace(" ", "\u2581"), kind_of.USER_DEFINED
        model.pieces.add(piece=piece, score=score, type=kind)
    trainer.model_type = trainer.UNIGRAM if unigram else trainer.BPE
    trainer.byte_fallback = kind_of.BYTE in kinds
    if all(piece.type != kind_of.UNKNOWN for piece in model.pieces):  # it has another name here
        model.pieces[tokenizer["unknown_token_id"]].type = kind_of.UNKNOWN
    normalizer.add_dummy_prefix = tokenizer.get("add_space_prefix", unigram)
    normalizer.remove_extra_whitespaces = tokenizer.get("remove_extra_whitespaces", False)
    if "precompiled_charsmap" in tokenizer:
        normalizer.precompiled_charsmap = tokenizer["precompiled_charsmap"].tobytes()
    return model.SerializeToString()


def _tekken(tokenizer: Mapping[str, Any]) -> bytes:
    # GGUF spells bytes as GPT-2 does: visible ones as themselves, and the rest in order from U+0100.
    hidden = (*range(33), *range(127, 161), 173)
    as_bytes = {256 + index: byte for index, byte in enumerate(hidden)}
    tokens = [token.decode() for token in tokenizer["tokens"]]
    special = tokenizer["token_type"].tolist().index(1)  # the special tokens come before the first normal one
    vocab = [base64.b64encode(token.translate(as_bytes).encode("latin-1")).decode() for token in tokens[special:]]
    return json.dumps(
        {
            "config": {"default_num_special_tokens": special, "default_vocab_size": len(tokens)},
            "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(vocab)],
            "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(tokens[:special])],
        }
    ).encode()


_TOKENIZERS = {"spiece_model": _sentencepiece, "tekken_model": _tekken}


def _rebuild_tokenizer(source: Source, fields: Mapping[str, Any]) -> None:
    needed = tokenizers.needed_by(source)
    tokenizer = {key.removeprefix("tokenizer.ggml."): value for key, value in fields.items()}
    if needed and needed.tensor in _TOKENIZERS and "tokens" in tokenizer:
        try:
            source.tensors[needed.tensor] = Entry.of_bytes(_TOKENIZERS[needed.tensor](tokenizer))
        except W6A8Error:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise W6A8Error(f"its tokenizer is incomplete ({error!r:.120})", _USE_SAFETENSORS) from None


def architecture_of(fields: Mapping[str, Any]) -> str:
    label = fields.get("general.architecture")
    return label.decode(errors="replace") if isinstance(label, bytes) else ""


def restore(source: Source, fields: Mapping[str, Any]) -> None:
    name = architecture_of(fields)
    if name not in ARCHITECTURES:
        raise W6A8Error(
            f"it is a {name!r:.80} model, and GGUF is read for {', '.join(ARCHITECTURES)}", _USE_SAFETENSORS
        )
    architecture, tensors = ARCHITECTURES[name], source.tensors
    source.tensors = {}
    for old, entry in tensors.items():
        if tokenizers.is_tokenizer(old):
            source.add(old, entry)
            continue
        layer, _, part = old.rpartition(".")
        block = re.search(r"(?<=blk\.)\d+", layer)
        new = architecture.names.get(layer.replace(block[0], "#", 1) if block else layer)
        if _UNUSED.fullmatch(old) or (new is None and layer == "output"):
            continue
        if new is None:
            raise W6A8Error(f"a {name} encoder in ComfyUI has no such layer", _USE_SAFETENSORS, layer=layer)
        if new.endswith("wi_1") and old.replace("ffn_up", "ffn_gate") not in tensors:
            new = new.removesuffix("_1")  # the first T5 has no gate
        source.add(f"{new.replace('#', block[0]) if block else new}.{part}", _restore_values(old, entry, name, fields))
    _rebuild_tokenizer(source, fields)
