"""How much a layer's relative error matters to the whole network: as measured, or else judged by its name and size.

The factors for names are fitted to each layer's share of the final error in small trained transformers.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from ..layer_kinds import is_modulation
from .plan import LayerPlan

# Errors of queries and keys pass through a softmax, and those of values go straight on.
_ROLES = {re.compile(r"(^|[._])w?(q|k|query|key)(_proj)?$"): 0.25, re.compile(r"(^|[._])w?(v|value)(_proj)?$"): 1.5}
# One layer that does the work of two counts as both would: attention and the feed-forward part, or gate and up.
_JOINED, _JOINED_FACTOR = re.compile(r"(^|\.)(single_blocks\.\d+\.linear[12]|gate_up(_proj)?)$"), math.sqrt(2)
_KEYS_OR_VALUES = re.compile(r"(^|[._])w?(k|v|key|value)(_proj)?$")
# In a block with two streams, the errors of the text's reach the picture only through attention.
_TEXT_STREAM, _TEXT_FACTOR = re.compile(r"\.\d+\.(txt_(attn|mlp|mod)|context_block)\."), 0.25
_FIRST_BLOCK = 2.5
_NUMBERED = re.compile(r"(.*?(?:^|\.))(\d{1,9})\.")

# Other converters keep Krea 2's keys wide, as they do the picture's modulation in Qwen-Image.
_FRAGILE = re.compile(r"\.attn\.wk$")
FRAGILE_BITS = 6

# The measurement saw few prompts, and perhaps no real one. This allows a layer 1.5 bits fewer than its name would.
_LEAST_OF_GUESS = 1 / 8


def is_fragile(layer: str) -> bool:
    """Whether it needs `FRAGILE_BITS`, unless a measurement says otherwise. It did for the text stream."""
    return (is_modulation(layer) and not _TEXT_STREAM.search(layer)) or bool(_FRAGILE.search(layer))


def depths(layers: Iterable[str]) -> dict[str, float]:
    """For each layer in a numbered block, the share of its stack that comes before it.

    A stack of single blocks goes on where that of double blocks ends.
    """
    places = {layer: (found[1], int(found[2])) for layer in layers if (found := _NUMBERED.match(layer))}
    lengths = {stack: last + 1 for stack, last in sorted(places.values())}

    def partner(stack: str, own: str, other: str) -> int:
        return lengths.get(stack.replace(own, other), 0) if own in stack else 0

    def depth(stack: str, index: int) -> float:
        before, after = partner(stack, "single_", "double_"), partner(stack, "double_", "single_")
        return (before + index) / (before + lengths[stack] + after)

    return {layer: depth(*place) for layer, place in places.items()}


def _place(depth: float | None) -> float:
    if depth is None:
        return 1
    return _FIRST_BLOCK if depth == 0 else 1 + depth**2


def _guess(layer: str, shape: Sequence[int], depth: float | None) -> float:
    size = math.prod(shape)
    if _KEYS_OR_VALUES.search(layer):  # narrow ones serve several heads each
        size = max(size, shape[-1] ** 2)
    role = next((factor for pattern, factor in _ROLES.items() if pattern.search(layer)), 1)
    stream = _TEXT_FACTOR if _TEXT_STREAM.search(layer) else 1
    joined = _JOINED_FACTOR if _JOINED.search(layer) else 1
    return math.sqrt(size) * role * joined * stream * _place(depth)


def importances(layers: Sequence[LayerPlan]) -> dict[str, float]:
    """A network's measured layers share out the sum of their guesses, so that they can be set beside all others."""
    places = depths(planned.name for planned in layers)
    found = {planned.name: _guess(planned.name, planned.shape, places.get(planned.name)) for planned in layers}

    networks: dict[str, dict[str, float]] = {}
    for planned in layers:
        if planned.sensitivity:
            networks.setdefault(planned.sensitivity.network, {})[planned.name] = planned.sensitivity.value
    for measured in networks.values():
        if total := sum(measured.values()):
            unit = sum(found[layer] for layer in measured) / total
            found |= {layer: max(value * unit, found[layer] * _LEAST_OF_GUESS) for layer, value in measured.items()}
    return found
