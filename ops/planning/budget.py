"""Choose each layer's format so that a file of a given size has the least error."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import W6A8Error
from ..formats import INT8, Entry, OwnFormat
from ..sizes import BitsPerWeight, Budget, human_size

_ACTIVATION_ERROR = INT8.typical_errors[0]  # only a layer in its original precision is spared this
WELL_USED = 0.95


class Choice(NamedTuple):
    format: OwnFormat | None  # None: as it is in the source
    nbytes: int
    cost: float  # its part of the model's squared error. Rounding errors are independent, so these add up


Candidates = Sequence[Choice]  # from the smallest, and each better than the one before


def candidates(
    shape: Sequence[int], original: Entry, usual: OwnFormat, kinds: Sequence[type[OwnFormat]], portable: bool,
    importance: float,
) -> Candidates:  # fmt: skip
    stays = original.packed_share == 1 or (original.as_stored and original.was and original.was.is_own)
    choices = [Choice(None, original.source_bytes, 0.0)] if stays else []  # another format would run slowly

    # More bits than a decoded weight had bring nothing back.
    most_bits = max(8 * original.spec.dtype.itemsize * original.packed_share, usual.bits)
    for kind in kinds:
        for group_size, error in kind.typical_errors.items():
            chosen = kind(group_size, usual.rotation, usual.weight_only)
            if kind.bits <= most_bits and not (portable and chosen.is_slow_in_stock):
                cost = importance * (error**2 + _ACTIVATION_ERROR**2)
                choices.append(Choice(chosen, chosen.nbytes(*shape), cost))
    useful: list[Choice] = []
    for choice in sorted(choices, key=lambda choice: choice[1:]):
        if not useful or choice.cost < useful[-1].cost:
            useful.append(choice)
    return useful


def _climb(by_layer: Sequence[Candidates], start: Sequence[Choice], room: int) -> list[Choice]:
    """Keep taking the step that removes most error for its bytes, among those that still fit."""
    chosen, left = list(start), room - sum(choice.nbytes for choice in start)
    steps: list[tuple[float, int, int, Choice]] = []

    def offer(layer: int) -> None:
        now = chosen[layer]
        better = [
            ((choice.cost - now.cost) / extra, layer, extra, choice)
            for choice in by_layer[layer]
            if 0 < (extra := choice.nbytes - now.nbytes) <= left
        ]
        if better:
            heapq.heappush(steps, min(better))

    for layer in range(len(by_layer)):
        offer(layer)
    while steps:
        _, layer, extra, choice = heapq.heappop(steps)
        if extra <= left:
            chosen[layer], left = choice, left - extra
        offer(layer)
    return chosen


def allocate(by_layer: Sequence[Candidates], room: int, spare: float) -> list[Choice]:
    """A choice for each layer, within `room` bytes and, if there is a way, leaving at most `spare` of them."""
    smallest = [choices[0] for choices in by_layer]

    def left(chosen: Sequence[Choice]) -> int:
        return room - sum(choice.nbytes for choice in chosen)

    plans = [_climb(by_layer, smallest, room)]
    if left(plans[0]) > spare:
        # Only large steps remain, so the model has few layers. Try each such step first.
        for layer, choices in enumerate(by_layer):
            for choice in choices:
                start = [*smallest[:layer], choice, *smallest[layer + 1 :]]
                if choice.nbytes > plans[0][layer].nbytes and left(start) >= 0:
                    plans.append(_climb(by_layer, start, room))
    return min(plans, key=lambda chosen: (left(chosen) > spare, sum(choice.cost for choice in chosen)))


def too_small(budget: Budget, smallest: int, weights: int = 0) -> W6A8Error:
    """It answers in the unit that was asked in. Bits a weight need the number of `weights`."""
    if isinstance(budget, BitsPerWeight):
        asked, enough = str(budget), str(BitsPerWeight.enough_for(smallest, weights))
    else:
        asked, enough = human_size(budget), human_size(smallest, round_up=True)
    problem = f"it cannot fit in {asked}: its smallest possible size is {smallest:,} bytes"
    return W6A8Error(problem, f"Give a budget of at least {enough}")


def fit(by_layer: Sequence[Candidates], budget: int, file_size: Callable[[Sequence[Choice]], int]) -> list[Choice]:
    """The best choices whose `file_size`, which also counts the header and all other tensors, is within `budget`.

    The smallest choices must be within it.
    """
    chosen = [choices[0] for choices in by_layer]
    if file_size(best := [choices[-1] for choices in by_layer]) <= budget:
        return best
    room = budget - file_size(chosen) + sum(choice.nbytes for choice in chosen)
    while True:
        chosen = allocate(by_layer, room, budget * (1 - WELL_USED) * 0.8)  # the header's size moves a little
        if (excess := file_size(chosen) - budget) <= 0:
            return chosen
        room = sum(choice.nbytes for choice in chosen) - excess
