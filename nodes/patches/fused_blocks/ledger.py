"""How the blocks of one model have run."""

from __future__ import annotations

from collections import Counter

from ....kernels.log import warn_once
from ..tracing.launches import Fused


class Ledger:
    """It counts calls of blocks."""

    def __init__(self) -> None:
        self.written = 0  # in their hand-written form
        self.traced: Counter[str] = Counter()  # by why their hand-written form did not run. Empty if they have none
        self.untraced = 0  # as they are, because tracing would not pay
        self.unfused: Counter[str] = Counter()  # by the reason
        self.patterns: set[Fused] = set()  # that tracing has found

    @property
    def fused(self) -> int:
        return self.written + self.traced.total()

    def note_traced(self, stock: type, reason: str, patterns: set[Fused]) -> None:
        self.traced[reason] += 1
        self.patterns |= patterns
        if reason:
            warn_once(f"blocks of the kind {stock.__name__} are fused in part, which can be slower, because {reason}.")

    def note_unfused(self, stock: type, reason: str) -> None:
        self.unfused[reason] += 1
        warn_once(f"blocks of the kind {stock.__name__} run unfused, which is slower, because {reason}.")
