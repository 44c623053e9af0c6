"""Sizes of files, cards and pictures, as people write and read them."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from .errors import W6A8Error

_SIZE = re.compile(r"([0-9]{1,3}(?:,[0-9]{3}){2,4}|[0-9]{0,15}[.,]?[0-9]{1,15}) ?(?:([kmgt])(i?)b?|(b|bytes?))?")
_EXAMPLES = "Write it like 11GB, 10.5 GiB or 800MB"
_BITS = re.compile(r"([0-9]{0,3}[.,]?[0-9]{1,6})[ -]?(?:bpw|bits?(?: ?(?:per|a|/) ?weight)?)")
_FEWEST_BITS, _MOST_BITS = 1, 32
_OUTPUT_SIZE = re.compile(r"([0-9]{1,6}) ?[x\xd7*] ?([0-9]{1,6})(?: ?[x\xd7*,] ?([0-9]{1,6})(?: ?frames?)?)?")
_SIDES, _FRAMES = range(16, 16385), range(1, 10001)


class OutputSize(NamedTuple):
    """Of a picture or a video, in pixels."""

    width: int
    height: int
    frames: int = 1

    def __str__(self) -> str:
        sides = f"{self.width}x{self.height}"
        return f"a {sides} picture" if self.frames == 1 else f"a {sides} video of {self.frames} frames"


@dataclass(frozen=True)
class BitsPerWeight:
    """A budget that follows the model's size: the bits of the whole file over all of its weights, as GGUF counts."""

    bits: Decimal

    def __str__(self) -> str:
        return f"{self.bits.normalize():f}bpw"

    def nbytes(self, weights: int) -> int:
        return int(self.bits * weights / 8)

    @classmethod
    def enough_for(cls, nbytes: int, weights: int) -> BitsPerWeight:
        """Rounded up to a hundredth of a bit."""
        return cls(Decimal(-(-800 * nbytes // weights)) / 100)


Budget = int | BitsPerWeight  # an int is the bytes of the whole file


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def is_auto(budget: str | None) -> bool:
    return _plain(budget or "") == "auto"


def parse_size(text: str, what: str = "budget", examples: str = _EXAMPLES) -> int:
    """GB is 1000³ bytes, as is a bare G. GiB is 1024³."""
    if not (match := _SIZE.fullmatch(_plain(text))):
        raise W6A8Error(f"the {what} {text[:40]!r} is not a size", examples)
    number, prefix, binary, in_bytes = match.groups()
    if ambiguous := re.fullmatch(r"[1-9][0-9]{0,2}([.,])[0-9]{3}", number):
        mark = "comma" if ambiguous[1] == "," else "point"
        raise W6A8Error(f"the {mark} in the {what} {text!r} may mark thousands or decimals", examples)
    value = Decimal(number.replace(",", "" if number.count(",") > 1 else "."))
    if not prefix and not in_bytes and value < 100_000:
        raise W6A8Error(f"the {what} {text!r} has no unit", examples)
    return int(value * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def parse_budget(text: str) -> Budget:
    """A size such as 11GB, or bits a weight such as 5.5bpw."""
    examples = "Write it like 11GB, 10.5 GiB or 5.5bpw"
    if not (match := _BITS.fullmatch(_plain(text))):
        return parse_size(text, "budget", examples)
    if not _FEWEST_BITS <= (bits := Decimal(match[1].replace(",", "."))) <= _MOST_BITS:
        raise W6A8Error(f"the budget {text!r} is not within {_FEWEST_BITS} to {_MOST_BITS} bits a weight", examples)
    return BitsPerWeight(bits)


def parse_vram(text: str) -> int:
    """A card that is sold as 12 GB has 12 GiB."""
    sold = re.fullmatch(r"([0-9]{1,3}(?:[.,][0-9]{1,2})?) ?(?:gb?)?", _plain(text))
    size = parse_size(f"{sold[1]} GiB" if sold else text, "VRAM")
    if not size:
        raise W6A8Error("the VRAM is 0", "Give the size of the card, such as 12GB")
    return size


def parse_output_size(text: str) -> OutputSize | None:
    """None for an empty text."""
    if not (plain := _plain(text)):
        return None
    examples = "Write it like 1024x1024, or 832x480x81 for a video of 81 frames"
    if not (match := _OUTPUT_SIZE.fullmatch(plain)):
        raise W6A8Error(f"the output size {text[:40]!r} is not a width and a height", examples)
    size = OutputSize(int(match[1]), int(match[2]), int(match[3] or 1))
    if size.width not in _SIDES or size.height not in _SIDES or size.frames not in _FRAMES:
        limits = f"{_SIDES[0]} to {_SIDES[-1]} pixels a side and {_FRAMES[0]} to {_FRAMES[-1]} frames"
        raise W6A8Error(f"the output size {text[:40]!r} is not within {limits}", examples)
    return size


def human_size(nbytes: float, round_up: bool = False) -> str:
    unit, size = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if nbytes >= s), ("kB", 1e3))
    return f"{math.ceil(nbytes / (size / 100)) / 100 if round_up else nbytes / size:.2f} {unit}"
