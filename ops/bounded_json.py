"""JSON from files that may be damaged. Its depth and size are checked before any object is built."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from .errors import W6A8Error

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
PAST_LIMIT = "No model needs that much, so download the file again"
_CHUNK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def _check_structure(raw: bytes, what: str) -> None:
    depth = values = quotes = 0
    escape = b""
    for start in range(0, len(raw), _CHUNK):
        chunk = (escape + raw[start : start + _CHUNK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        marks = np.frombuffer(chunk.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        marks = marks[~(in_string | is_quote)]
        opens, closes = (marks | 32) == ord("{"), (marks | 32) == ord("}")  # bit 5 turns [ ] into { }
        depths = depth + np.cumsum(opens.astype(np.int32) - closes)
        if depths.max(initial=0) > MAX_DEPTH:
            raise W6A8Error(f"{what} is nested deeper than the limit of {MAX_DEPTH}", PAST_LIMIT)
        depth = int(depths[-1]) if len(depths) else depth
        quotes += int(np.count_nonzero(is_quote))
        values += len(marks) - int(np.count_nonzero(closes))
        if values > MAX_VALUES:
            raise W6A8Error(f"{what} has more than the limit of {MAX_VALUES:,} values", PAST_LIMIT)


def parse_object(raw: bytes, what: str, remedy: str) -> dict[str, Any]:
    """The object in UTF-8 text. `what` names the text in errors."""
    _check_structure(raw, what)
    try:
        value = json.loads(raw.decode())
    except (ValueError, RecursionError) as error:
        raise W6A8Error(f"{what} is not JSON ({error})", remedy) from None
    if not isinstance(value, dict):
        raise W6A8Error(f"{what} is not a JSON object", remedy)
    return value
