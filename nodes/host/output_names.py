"""A `filename_prefix`, as ComfyUI's own save nodes read it.

ComfyUI fills in `%year%` and the like on the server, and `%date:yyyy-MM-dd%` in the page. The pack does both on the
server: a prompt that changed with the clock would have Save write gigabytes again.
"""

from __future__ import annotations

import re
from datetime import datetime
from pathlib import Path

import folder_paths

from ...ops.errors import W6A8Error

_DATE = re.compile(r"%date:([^%]*)%")
_DATE_FIELD = re.compile(r"yyyy|yy|MM?|dd?|hh?|mm?|ss?")
_FORBIDDEN = re.compile(r'[:*?"<>|\x00-\x1f]')  # on Windows
_LONGEST_NAME = 100


def with_date(prefix: str, now: datetime) -> str:
    values = {"y": now.year % 100, "M": now.month, "d": now.day, "h": now.hour, "m": now.minute, "s": now.second}

    def field(found: re.Match[str]) -> str:
        letters = found[0]
        return str(now.year) if letters == "yyyy" else str(values[letters[0]]).zfill(len(letters))

    return _DATE.sub(lambda date: _DATE_FIELD.sub(field, date[1]), prefix)


def next_model_path(folder: str, prefix: str) -> Path:
    """A free name in `folder` of ComfyUI's output."""
    root = Path(folder_paths.get_output_directory(), folder)
    root.mkdir(parents=True, exist_ok=True)
    parts = re.split(r"[/\\]", prefix)
    plain = all(part.strip(". ") and len(part) <= _LONGEST_NAME and not _FORBIDDEN.search(part) for part in parts)
    if not plain or not root.joinpath(*parts).resolve().is_relative_to(root.resolve()):
        problem = f"{prefix[:60]!r} cannot be a file name in output/{folder}"
        raise W6A8Error(problem, 'Use a name such as flux or mine/flux, with none of : * ? " < > |')
    directory, stem, counter, _, _ = folder_paths.get_save_image_path("/".join(parts), str(root))
    return Path(directory, f"{stem}_{counter:05}_.safetensors")
