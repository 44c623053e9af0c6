"""Open whatever the user has as a `Source`, under ComfyUI's names and with every foreign packing decoded."""

from __future__ import annotations

from pathlib import Path

from ..errors import W6A8Error
from ..files import record
from ..formats import AUTO
from . import checks, containers, embeddings, guards, missing, packings, tokenizers, unloadable
from .base import Source, StoredLayer
from .rename import to_comfy
from .side_files import Scheme

__all__ = ["Source", "StoredLayer", "open_source"]


def open_source(path: Path, rename: bool = True, target: str = AUTO) -> Source:
    """`path` is a model file, an index, or any one shard. Only headers and a few small tensors are read here.

    `target` is the format option. It decides which packed layers stay as they are.
    """
    try:
        source = containers.read(path)
        guards.lift(source)
        checks.refuse_other_kinds(source)
        scheme = Scheme(source)
        source.record = record.read(source.metadata)
        packings.unpack(source, scheme, target)
        if rename:
            to_comfy(source)
            unloadable.unpack(source)
            embeddings.move_head(source)
            tokenizers.restore_bytes(source)
            tokenizers.embed(source)
        missing.require_complete(source)
        source.notes += packings.passing_notes(source)
        if scheme.is_used:
            packings.keep_high_precision(source)
        checks.require_finite(source)
    except W6A8Error as error:
        raise error.at(path) from None
    except OSError as error:
        raise W6A8Error(f"reading it failed ({error})", "Check the path and its permissions", file=path) from None
    return source
