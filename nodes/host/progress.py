"""One progress bar for all that a node does. Each part of the work fills its own stretch of it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import accumulate, pairwise

import comfy.model_management
import comfy.utils

Show = Callable[[int, int], None]  # work done and work in all

_TICKS = 1000


class _Bar:
    def __init__(self, show: Show) -> None:
        self._show, self._ticks = show, -1

    def advance_to(self, share: float) -> None:
        if (ticks := round(_TICKS * share)) > self._ticks:
            self._ticks = ticks
            self._show(ticks, _TICKS)


class Stretch:
    """A part of a bar that never moves back. Every report also looks for Cancel."""

    def __init__(self, show: Show | None = None) -> None:
        """All of a new bar, which is the running node's unless `show` draws it."""
        self._bar = _Bar(show or comfy.utils.ProgressBar(_TICKS).update_absolute)
        self._start, self._end = 0.0, 1.0

    @classmethod
    def hidden(cls) -> Stretch:
        """For brief work of unknown length, which can still be cancelled."""
        return cls(lambda done, total: None)

    def _at(self, share: float) -> float:
        return self._start + (self._end - self._start) * share

    def __call__(self, done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        self._bar.advance_to(self._at(min(done / max(total, 1), 1)))

    def finish(self) -> None:
        self._bar.advance_to(self._end)

    def _part(self, start: float, end: float) -> Stretch:
        part = copy.copy(self)
        part._start, part._end = self._at(start), self._at(end)
        return part

    def split(self, *weights: float) -> list[Stretch]:
        """Consecutive stretches, with lengths in these proportions."""
        marks = [weight / (sum(weights) or 1) for weight in accumulate(weights, initial=0.0)]
        return [self._part(start, end) for start, end in pairwise(marks)]

    def steps(self, count: int) -> Steps:
        return Steps(self, count)


class Steps:
    """A stretch that is filled as ComfyUI's own bar is."""

    def __init__(self, stretch: Stretch, count: int) -> None:
        self._stretch, self._count, self._done = stretch, count, 0

    def update(self, steps: int) -> None:
        self._done += steps
        self._stretch(self._done, self._count)
