"""What a file's header says about how the file was made, and what it keeps of its source's header."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..bounded_json import parse_object
from ..errors import REDOWNLOAD, W6A8Error, listed

KEY = "comfy_w6a8"  # version 1 is only a digest of the job
VERSION = 2
PACK_VERSION = "0.1.0"
WIDEST_ERROR = 0.123456  # no error takes more characters
_ACTED_ON = "config"  # the one other entry that changes what ComfyUI builds
# A result keeps these of its source's entries. Any other may hold a trainer's paths, captions or keys.
_READ_BY_LOADERS = ("config", "format", "model_version", "tae_latent_channels")
_CREDITS = re.compile(
    r"(modelspec\.)?(licen[cs]e(_name|_link)?|authors?|title|trigger([_ ]?(word|phrase))?s?)", re.IGNORECASE
)
_NAMED = 30


@dataclass(frozen=True)
class Record:
    source: str = ""  # a file name, never a path
    source_precision: str = ""
    source_bytes: int = 0  # of its tensors
    source_sha256: list[str] = field(default_factory=list)  # of each file that was read; empty for a loaded model
    merged_patches: int = 0  # tensors that LoRAs or merges changed
    options: dict[str, Any] = field(default_factory=dict)
    device: str = ""  # its kind, which decides what effort "auto" is
    calibration: list[dict[str, Any]] = field(default_factory=list)  # method, runs and rows for each network
    calibration_sha256: list[str] = field(default_factory=list)
    weight_errors: dict[str, float] = field(default_factory=dict)  # relative L2, by layer
    output_errors: dict[str, float] = field(default_factory=dict)  # the same for calibrated layers
    pack: str = PACK_VERSION
    oldest_comfyui: str = ""  # empty where only the pack's loaders open the file
    crc32: dict[str, str] = field(default_factory=dict)  # of each tensor's bytes


def _is_kept(key: str) -> bool:
    return key in _READ_BY_LOADERS or bool(_CREDITS.fullmatch(key))


def note_on_the_rest(metadata: Mapping[str, str]) -> str:
    """Empty where nothing is left out."""
    if not (rest := sorted(key for key in metadata if key != KEY and not _is_kept(key))):
        return ""
    return f"Header entries that may be private, or fit only the source, are left out: {listed(rest, _NAMED)}."


def _text(fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _own_checksum(fields: Mapping[str, Any], metadata: Mapping[str, str]) -> str:
    return f"{zlib.crc32(_text([fields, metadata.get(_ACTED_ON)]).encode()):08x}"


def header(source_metadata: Mapping[str, str], record: Record) -> dict[str, str]:
    """The metadata of a result."""
    metadata = {key: text for key, text in source_metadata.items() if _is_kept(key)}
    fields = {"version": VERSION, **vars(record)}
    return metadata | {KEY: _text(fields | {"record_crc32": _own_checksum(fields, metadata)})}


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str) or (isinstance(value, int) and 0 <= value < 1 << 128)


def _is_error(value: object) -> bool:
    return isinstance(value, float) and 0 <= value < 1e3


def _is_text(value: object) -> bool:
    return isinstance(value, str)


# What the items of each list or dict must be.
_ITEMS: dict[str, Callable[[Any], bool]] = {
    "source_sha256": _is_text,
    "options": _is_plain,
    "calibration": lambda item: isinstance(item, dict) and all(map(_is_plain, item.values())),
    "calibration_sha256": _is_text,
    "weight_errors": _is_error,
    "output_errors": _is_error,
    "crc32": _is_text,
}


def _is_well_formed(name: str, value: Any, like: Any) -> bool:
    if type(value) is not type(like):
        return False
    if name not in _ITEMS:
        return _is_plain(value)
    return all(map(_ITEMS[name], value.values() if isinstance(value, dict) else value))


def read(metadata: Mapping[str, str]) -> Record | None:
    """None for a file of another converter or of the first release. Raises if the record is damaged."""
    if KEY not in metadata:
        return None
    fields = parse_object(metadata[KEY].encode(errors="replace"), "the record in its header", REDOWNLOAD)
    if (stated := fields.pop("record_crc32", None)) is None and fields.get("version") != VERSION:
        return None
    known = vars(Record())
    if stated != _own_checksum(fields, metadata) or not all(
        _is_well_formed(name, fields.get(name), like) for name, like in known.items()
    ):
        raise W6A8Error(f"the record or the {_ACTED_ON} in its header has changed since it was written", REDOWNLOAD)
    return Record(**{name: fields[name] for name in known})
