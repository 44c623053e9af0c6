"""JSON from files that may be damaged. Callers cap its bytes."""

from __future__ import annotations

import json
from typing import Any

from .errors import W6A8Error

MAX_DEPTH = 64
MAX_MARKS = 2_000_000  # a few bytes can spell a value that takes hundreds in RAM
PAST_LIMIT = "No model needs that much, so download the file again"


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inner if isinstance(item, dict | list)]
    return bool(level)


def parse_object(raw: bytes, what: str, remedy: str) -> dict[str, Any]:
    """The object in UTF-8 text. `what` names the text in errors."""
    if sum(map(raw.count, b",[{")) > MAX_MARKS:
        raise W6A8Error(f"{what} has more than the limit of {MAX_MARKS:,} commas and brackets", PAST_LIMIT)
    too_deep = W6A8Error(f"{what} is nested deeper than the limit of {MAX_DEPTH}", PAST_LIMIT)
    try:
        value = json.loads(raw.decode())
    except ValueError as error:
        raise W6A8Error(f"{what} is not JSON ({error})", remedy) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise W6A8Error(f"{what} is not a JSON object", remedy)
    if _is_too_deep(value):
        raise too_deep
    return value
