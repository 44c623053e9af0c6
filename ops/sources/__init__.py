"""Open a model file as a `Source`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from .. import tensorfile
from ..errors import W6A8Error
from .base import Entry, Source, StoredLayer
from .markers import read_markers

__all__ = ["Entry", "Source", "StoredLayer", "open_source"]

# ComfyUI fuses or splits these while it loads, and would drop their scales without a word.
_FOREIGN_NAMES = ("transformer_blocks.0.attn.to_q.weight", "transformer.resblocks.0.attn.in_proj_weight")


def open_source(path: Path) -> Source:
    header = tensorfile.read_header(path)
    tensors = {
        name: Entry(spec, partial(tensorfile.read_tensor, path, spec, offset))
        for name, (spec, offset) in header.tensors.items()
    }
    if any(name in tensors for name in _FOREIGN_NAMES) and "txt_norm.weight" not in tensors:
        raise W6A8Error("it has diffusers or OpenCLIP names", "Use the single file made for ComfyUI", file=path)
    source = Source(str(path), tensors, header.metadata, native=True)
    read_markers(source)
    return source
