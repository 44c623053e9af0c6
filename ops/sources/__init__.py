"""Open whatever the user has as a `Source`, under ComfyUI's names and with every foreign packing decoded."""

from __future__ import annotations

from pathlib import Path

from ..errors import W6A8Error
from . import checks, containers, packings, tokenizers
from .base import Entry, Source, StoredLayer
from .rename import to_comfy
from .side_files import Scheme

__all__ = ["Entry", "Source", "StoredLayer", "open_source"]


def open_source(path: Path, rename: bool = True) -> Source:
    """`path` is a model file, an index, or any one shard. Only headers and markers are read here."""
    try:
        source = containers.read(path)
        checks.refuse_other_kinds(source)
        scheme = Scheme(source)
        packings.unpack(source, scheme)
        if rename:
            to_comfy(source)
            tokenizers.embed(source)
        if scheme.is_used:
            packings.keep_high_precision(source)
        checks.require_finite(source)
    except W6A8Error as error:
        raise error.at(path) from None
    except OSError as error:
        raise W6A8Error(f"reading it failed ({error})", "Check the path and its permissions", file=path) from None
    return source
