"""Which entries of a source's header a result keeps. Any other may hold a trainer's paths, captions or keys."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..errors import listed

RECORD = "comfy_w6a8"
_READ_BY_LOADERS = ("config", "format", "model_version", "tae_latent_channels")
_CREDITS = re.compile(
    r"(modelspec\.)?(licen[cs]e(_name|_link)?|authors?|title|trigger([_ ]?(word|phrase))?s?)", re.IGNORECASE
)
_NAMED = 30


def _is_kept(key: str) -> bool:
    return key in _READ_BY_LOADERS or bool(_CREDITS.fullmatch(key))


def kept(metadata: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in metadata.items() if _is_kept(key)}


def note_on_the_rest(metadata: Mapping[str, str]) -> str:
    """Empty where nothing is left out."""
    if not (rest := sorted(key for key in metadata if key != RECORD and not _is_kept(key))):
        return ""
    return f"Header entries that may be private, or fit only the source, are left out: {listed(rest, _NAMED)}."
