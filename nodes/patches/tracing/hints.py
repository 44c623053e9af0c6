"""What earlier calls of a kind of block have shown. It holds no tensor and no size."""

from __future__ import annotations

from collections.abc import Hashable

_MOST_STEPS = 4096  # of a model. A block has some 40 on each of its paths


class Step:
    """One match of a pattern, after a certain run of earlier matches."""

    __slots__ = ("following", "is_known", "is_used", "is_wanted", "made_from", "siblings")

    def __init__(self) -> None:
        self.following: dict[Hashable, Step] = {}
        self.made_from: list[Step] = []
        self.is_known = False  # a call has gone through it to the block's end
        self.is_used = False  # a pattern took its result
        self.is_wanted = False  # something else did, or may have
        self.siblings: tuple[str, ...] = ()  # the layers that share the input of this step's layer, itself among them

    def want(self) -> None:
        self.is_wanted = True
        for step in self.made_from:
            step.want()

    def settle(self) -> None:
        """A result that nothing was seen to use may have gone to a kernel that bypasses torch."""
        if not self.is_used:
            self.want()
        self.is_known = True


class Hints:
    """A tree of steps for each kind of call. The blocks of a model share them, so only the first of a kind is slow."""

    def __init__(self) -> None:
        self._root, self._count = Step(), 0

    def start(self, kind: Hashable) -> Step:
        if self._count > _MOST_STEPS:
            self._root, self._count = Step(), 0
        return self.after(self._root, kind)

    def after(self, step: Step, match: Hashable) -> Step:
        if (found := step.following.get(match)) is None:
            found = step.following[match] = Step()
            self._count += 1
        return found
