"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import math
import re
import unicodedata
from decimal import Decimal

from .errors import W6A8Error

_SIZE = re.compile(r"([0-9]{1,3}(?:,[0-9]{3}){2,4}|[0-9]{0,15}[.,]?[0-9]{1,15}) ?(?:([kmgt])(i?)b?|(b|bytes?))?")
_EXAMPLES = "Write it like 11GB, 10.5 GiB or 800MB"


def parse_size(text: str) -> int:
    """GB is 1000³ bytes, as is a bare G. GiB is 1024³."""
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    if not (match := _SIZE.fullmatch(plain)):
        raise W6A8Error(f"the budget {text[:40]!r} is not a size", _EXAMPLES)
    number, prefix, binary, in_bytes = match.groups()
    if ambiguous := re.fullmatch(r"[1-9][0-9]{0,2}([.,])[0-9]{3}", number):
        mark = "comma" if ambiguous[1] == "," else "point"
        raise W6A8Error(f"the {mark} in the budget {text!r} may mark thousands or decimals", _EXAMPLES)
    value = Decimal(number.replace(",", "" if number.count(",") > 1 else "."))
    if not prefix and not in_bytes and value < 100_000:
        raise W6A8Error(f"the budget {text!r} has no unit", _EXAMPLES)
    return int(value * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def human_size(nbytes: float, round_up: bool = False) -> str:
    unit, size = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if nbytes >= s), ("kB", 1e3))
    return f"{math.ceil(nbytes / (size / 100)) / 100 if round_up else nbytes / size:.2f} {unit}"
