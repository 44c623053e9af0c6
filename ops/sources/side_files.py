"""The small files beside a model: its index, and the config that says how it was quantized."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bounded_json import PAST_LIMIT, parse_object
from ..errors import DOWNLOAD, W6A8Error, errors_at
from .base import Source

MAX_JSON_BYTES = 32_000_000
# Each file, and the key under which it holds the scheme if it holds anything else.
CONFIGS = {
    "config.json": "quantization_config",
    "hf_quant_config.json": "quantization",
    "quantization_config.json": "",
    "quantize_config.json": "",
    "quant_config.json": "",
}


def beside(path: Path, name: str) -> Path | None:
    """The file `name` next to `path`, or next to what `path` links to."""
    return next((file for file in (path.parent / name, path.resolve().parent / name) if file.is_file()), None)


def refuse_stand_ins(path: Path) -> bytes:
    """Refuse what a failed download leaves in place of a file. Returns the first bytes of any other."""
    with path.open("rb") as file:
        start = file.read(512)
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start.strip(b"\0"):
        raise W6A8Error("it is empty, or its download has not finished", DOWNLOAD, file=path)
    if text.startswith(b"version https://git-lfs"):
        raise W6A8Error(
            "this is a Git LFS pointer, not the file itself", "Run `git lfs pull` or download it", file=path
        )
    if text.startswith(b"<") and b"\0" not in start[:8] and text[1:8].isascii():
        remedy = "Log in if the site asks for it, and use the download button rather than the page's address"
        raise W6A8Error("this is a web page (HTML), not the file itself", remedy, file=path)
    return start


def read_json(path: Path) -> dict[str, Any]:
    refuse_stand_ins(path)
    remedy = "Repair it and save it as UTF-8, or download it again"
    with errors_at(path):
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise W6A8Error(f"it has {size:,} bytes, past the limit of {MAX_JSON_BYTES:,}", PAST_LIMIT)
        raw = path.read_bytes()
        return parse_object(raw.decode(json.detect_encoding(raw), "replace").encode(), "it", remedy)


class Scheme:
    """The `quantization_config` of a checkpoint. It is read only when a layer needs it."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @cached_property
    def config(self) -> dict[str, Any]:
        if text := self._source.metadata.pop("quantization_config", ""):
            return parse_object(text.encode(errors="replace"), "its quantization_config", DOWNLOAD)
        for name, key in CONFIGS.items():
            if path := beside(self._source.files[0], name):
                whole = read_json(path)
                nested = whole.get("text_config")
                config = (whole.get(key) or (isinstance(nested, dict) and nested.get(key))) if key else whole
                if config and isinstance(config, dict):
                    self._source.add_file(path)
                    return config
        return {}

    @property
    def method(self) -> str:
        """Empty where there is no config. Older ModelOpt and AutoAWQ configs do not name theirs."""
        implied = "modelopt" if "quant_algo" in self.config else "awq" if "w_bit" in self.config else ""
        return str(self.config.get("quant_method", implied)).lower()

    @property
    def is_used(self) -> bool:
        return bool(vars(self).get("config"))
