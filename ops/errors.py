"""The errors and notes that users see."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..kernels.log import printable

DOWNLOAD = "Download the file again"
REDOWNLOAD = "Download the file again, or convert it again from the original model"
USE_ORIGINAL = "Convert the BF16, FP16 or FP32 original instead"


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    """Such as "1 layer" or "1,200 layers"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Note(NamedTuple):
    """What the user should know about a conversion that goes ahead."""

    text: str
    is_warning: bool = True  # False if it asks nothing of someone who runs the result here, with the pack


class W6A8Error(ValueError):
    """Bad input, told as: which file, which layer, what is wrong, what to do."""

    def __init__(self, problem: str, remedy: str, *, file: object = None, layer: str | None = None) -> None:
        self.problem, self.remedy, self.file, self.layer = problem, remedy, file, layer
        place = [str(part) for part in (file, layer and f"layer {layer}") if part]
        super().__init__(printable(": ".join([*place, f"{problem}. {remedy}."])))

    def at(self, file: object, layer: str | None = None) -> W6A8Error:
        """The same error, placed by a caller that knows where it happened."""
        return W6A8Error(self.problem, self.remedy, file=self.file or file, layer=self.layer or layer)


@contextlib.contextmanager
def errors_at(file: object, layer: str | None = None) -> Iterator[None]:
    """Places the errors of a block."""
    try:
        yield
    except W6A8Error as error:
        raise error.at(file, layer) from None
