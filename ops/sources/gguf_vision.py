"""The vision tower of a text encoder in GGUF, which llama.cpp keeps in a second file, the mmproj."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import W6A8Error
from ..formats import Entry, Spec
from ..formats.decoding import DECODED
from .base import Source
from .gguf_header import read_header
from .rename import fuse
from .shards import is_mmproj

_GET_ANOTHER = "Download the mmproj from the same page as the encoder, or move this one away"


class Tower(NamedTuple):
    projector: bytes  # llama.cpp's name for its kind
    names: Mapping[str, str]  # llama.cpp's to ComfyUI's, with # for the block
    norm_offset: float = 0  # what was added to the weight of the projector's norm


def _blocks(new: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"v.blk.#.{old}": f"{new}.#.{name}" for old, name in names.items()}


_QWEN_BLOCK = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
_QWEN25 = _blocks("visual.blocks", _QWEN_BLOCK | {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}) | {
    "v.patch_embd": "visual.patch_embed.proj", "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2",
}  # fmt: skip
_QWEN3 = _blocks("visual.blocks", _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}) | {
    "v.patch_embd": "visual.patch_embed.proj", "v.position_embd": "visual.pos_embed", "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1", "mm.2": "visual.merger.linear_fc2",
    "v.deepstack.#.norm": "visual.deepstack_merger_list.#.norm",
    **{f"v.deepstack.#.{x}": f"visual.deepstack_merger_list.#.linear_{x}" for x in ("fc1", "fc2")},
}  # fmt: skip
_SIGLIP = _blocks("vision_model.encoder.layers", {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
    "ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2",
}) | {
    "v.patch_embd": "vision_model.embeddings.patch_embedding", "v.post_ln": "vision_model.post_layernorm",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "mm.input_projection": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}  # fmt: skip

# By the architecture of the encoder.
TOWERS = {
    "qwen2vl": Tower(b"qwen2.5vl_merger", _QWEN25),
    "qwen3vl": Tower(b"qwen3vl_merger", _QWEN3),
    "gemma3": Tower(b"gemma3", _SIGLIP, norm_offset=1),
}


def _fits(fields: Mapping[str, Any], tower: Tower, width: int) -> bool:
    kind = fields.get("clip.projector_type", fields.get("clip.vision.projector_type"))
    found = fields.get("clip.vision.projection_dim")
    return isinstance(kind, bytes) and kind == tower.projector and isinstance(found, int) and found == width


def _words(path: Path) -> set[str]:
    """Of its name, but for the precision."""
    return {word for word in re.split(r"[-.]", path.stem.casefold()) if not re.match(r"(i?q|b?f)\d", word)}


def find_mmproj(encoder: Path, tower: Tower, width: int) -> Path | None:
    """Of those beside the encoder that fit it, the one with most of its name, and then the most exact."""
    fitting = []
    for path in sorted(encoder.parent.iterdir()):
        with contextlib.suppress(W6A8Error, OSError):  # the note then says that none fits
            if is_mmproj(path.name) and _fits(read_header(path).fields, tower, width):
                fitting.append(path)

    def merit(path: Path) -> tuple[int, int]:
        return len(_words(path) & _words(encoder)), path.stat().st_size

    return max(fitting, key=merit, default=None)


def _join_split(tensors: dict[str, Entry], tower: Tower) -> None:
    """llama.cpp splits Qwen's q, k and v, and the two frames of its patch convolution."""
    for name in [name for name in tensors if ".attn_q." in name and "v.blk.#.attn_qkv" in tower.names]:
        pieces = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = fuse(pieces)
    if second := tensors.pop("v.patch_embd.weight.1", None):
        first = tensors["v.patch_embd.weight"]
        spec = Spec((*first.spec.shape[:2], 2, *first.spec.shape[2:]), first.spec.dtype)
        tensors["v.patch_embd.weight"] = first.then(lambda one: torch.stack([one, second.read().to(one)], 2), spec)


def _swap_old_mlp(tensors: dict[str, Entry]) -> None:
    """Converters before May 2025 gave up and down each other's names."""
    up = tensors.get("v.blk.0.ffn_up.weight")
    if up and up.spec.shape[0] < up.spec.shape[-1]:
        for name in [name for name in tensors if ".ffn_up." in name]:
            other = name.replace("ffn_up", "ffn_down")
            tensors[name], tensors[other] = tensors[other], tensors[name]


def add_tower(source: Source, tower: Tower, mmproj: Source) -> None:
    tensors = dict(mmproj.tensors)
    try:
        _join_split(tensors, tower)
        _swap_old_mlp(tensors)
    except KeyError as missing:
        raise W6A8Error(f"it lacks the tensor {missing}", _GET_ANOTHER) from None
    # llama.cpp numbers these by the block that they read, and ComfyUI from 0.
    taps = sorted({int(found[1]) for name in tensors if (found := re.match(r"v\.deepstack\.(\d{1,9})\.", name))})
    # ComfyUI knows a whole Qwen3-VL by this prefix, and the 32B that is cut to 50 layers by its absence.
    prefix = "model." if taps and "model.layers.49.input_layernorm.weight" not in source.tensors else ""
    for old, entry in tensors.items():
        layer, _, part = old.rpartition(".")
        numbered = re.fullmatch(r"(v\.\w+\.)(\d{1,9})(\..+)", layer)
        if not (new := tower.names.get(f"{numbered[1]}#{numbered[3]}" if numbered else layer)):
            raise W6A8Error("this vision tower in ComfyUI has no such layer", _GET_ANOTHER, layer=layer)
        if numbered:
            new = new.replace("#", str(taps.index(int(numbered[2]))) if "deepstack" in layer else numbered[2])
        if layer == "mm.soft_emb_norm":
            entry = entry.then(lambda norm: norm.float() - tower.norm_offset, Spec(entry.spec.shape, torch.float32))
        if entry.spec.dtype == torch.float32:  # llama.cpp widened it
            entry = replace(entry.then(lambda t: t.to(DECODED), Spec(entry.spec.shape, DECODED)), packed_share=2)
        source.add(prefix + (new if new.endswith("_weight") else f"{new}.{part}"), entry)
