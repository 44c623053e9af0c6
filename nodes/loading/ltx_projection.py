"""LTX-2's text encoder is Gemma and a projection, which is in the checkpoint or in a small file of its own."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.sources.base import Source
from . import conversions

_PROJECTION = "text_embedding_projection."
_CONNECTORS = "_embeddings_connector."  # ComfyUI runs those of the first checkpoints in the text encoder


def has_projection(source: Source) -> bool:
    return any(name.startswith(_PROJECTION) for name in source.tensors)


def is_second_file(source: Source) -> bool:
    return has_projection(source) and not any(name.startswith("model.layers.") for name in source.tensors)


def projection_of(source: Source) -> Source:
    """The few tensors of `source` that the text encoder takes."""
    if not has_projection(source):
        remedy = "Choose the LTX-2 checkpoint that you sample with, or leave ckpt_name at (none)"
        raise W6A8Error("it has no text projection of LTX-2", remedy, file=source.name)
    tensors = {n: entry for n, entry in source.tensors.items() if n.startswith(_PROJECTION) or _CONNECTORS in n}
    return replace(source, tensors=tensors)


def read(source: Source) -> dict[str, Tensor]:
    conversions.require_sound(source.files)
    state = {name: entry.read() for name, entry in source.tensors.items()}
    source.require_unchanged()
    return state
