"""Token embeddings and heads, as ComfyUI's loaders need them."""

from __future__ import annotations

from ..formats import Entry, fp8
from ..layer_kinds import is_embedding
from .base import Source, StoredLayer

_HEAD, _LOADED_HEAD = "lm_head", "model.lm_head"


def keep_fp8(source: Source, layer: str, weight: Entry) -> None:
    """Let a plain FP8 embedding pass through."""
    stored, parts = fp8.with_marker(weight)
    source.stored[layer] = StoredLayer(stored, weight.spec.shape)
    source.tensors |= {f"{layer}.{part}": entry for part, entry in parts.items()}


def loaded_name(name: str) -> str:
    """ComfyUI moves a head's weight under `model.` while it loads, but would leave its scale behind."""
    return f"model.{name}" if name.startswith(f"{_HEAD}.") else name


def has_stray_head(source: Source) -> bool:
    """Whether this is a language model whose head ComfyUI would move."""
    under_model = any(
        name.startswith("model.") and is_embedding(name.removesuffix(".weight")) for name in source.tensors
    )
    return under_model and f"{_HEAD}.weight" in source.tensors and f"{_LOADED_HEAD}.weight" not in source.tensors


def move_head(source: Source) -> None:
    if not has_stray_head(source):
        return
    source.tensors = {loaded_name(name): entry for name, entry in source.tensors.items()}
    if _HEAD in source.stored:
        source.stored[_LOADED_HEAD] = source.stored.pop(_HEAD)
