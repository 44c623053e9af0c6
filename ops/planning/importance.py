"""How much a layer's relative error matters to the whole network, judged by its name and size.

The factors are fitted to each layer's share of the final error in small trained transformers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

# Errors of queries and keys pass through a softmax, and those of values go straight on.
_ROLES = {re.compile(r"(^|[._])w?(q|k|query|key)(_proj)?$"): 0.25, re.compile(r"(^|[._])w?(v|value)(_proj)?$"): 1.5}
_FIRST_BLOCK = 2.5
_NUMBERED = re.compile(r"(.*?(?:^|\.))(\d{1,9})\.")


def depths(layers: Iterable[str]) -> dict[str, float]:
    """For each layer in a numbered block, the share of its stack of blocks that comes before it."""
    places = {layer: (found[1], int(found[2])) for layer in layers if (found := _NUMBERED.match(layer))}
    last = dict(sorted(places.values()))
    return {layer: index / (last[stack] + 1) for layer, (stack, index) in places.items()}


def _place(depth: float | None) -> float:
    if depth is None:
        return 1
    return _FIRST_BLOCK if depth == 0 else 1 + depth**2


def importance(layer: str, shape: Sequence[int], depth: float | None) -> float:
    role = next((factor for pattern, factor in _ROLES.items() if pattern.search(layer)), 1)
    return math.sqrt(math.prod(shape)) * role * _place(depth)
