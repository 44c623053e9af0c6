"""Find the layers of one network among those of a file, which may hold it under a prefix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

Shapes = Mapping[str, Sequence[int]]


def _matches(wanted: Shapes, offered: Shapes, dropped: int) -> dict[str, str]:
    tails = {name.split(".", dropped)[-1]: name for name in wanted}
    found: dict[str, dict[str, str]] = {}
    for layer, shape in offered.items():
        for start in (0, *(i + 1 for i, character in enumerate(layer) if character == ".")):
            name = tails.get(layer[start:])
            if name is not None and tuple(wanted[name]) == tuple(shape):
                found.setdefault(layer[:start], {})[name] = layer
    return max(found.values(), key=len, default={})


def match_layers(wanted: Shapes, offered: Shapes) -> dict[str, str]:
    """The name in `offered` of each layer of `wanted` that is there with the same shape, all under one prefix."""
    # ComfyUI changes the first part of the names of some text encoders while it loads them.
    return max((_matches(wanted, offered, dropped) for dropped in (0, 1)), key=len)
