"""How far a recording has come: the layers that have enough rows, and the runs that the others still need."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import counted
from ..families.policy import Policy
from ..layer_kinds import needs_calibration
from ..layer_names import Shapes
from ..quantize.hessian import MIN_ROWS


class Coverage(NamedTuple):
    enough: int
    layers: int
    runs: int
    more_runs: int  # of the kind recorded so far, until the last layer has enough

    def __str__(self) -> str:
        state = f"{self.enough} of {counted(self.layers, 'layer')} have enough rows after {counted(self.runs, 'run')}"
        if not self.more_runs:
            return f"{state}: ready to quantize"
        return f"{state}: about {self.more_runs} more, with other prompts, will complete it"


def quantized_layers(shapes: Shapes) -> list[str]:
    """Those that a conversion with the default options would quantize."""
    policy = Policy([f"{layer}.weight" for layer in shapes], list(shapes))
    return [layer for layer, (n, k) in shapes.items() if not (policy.forbids(layer, k) or policy.keeps(layer, n))]


def wanted_layers(shapes: Shapes) -> list[str]:
    """Those of them that get their rows from runs."""
    return list(filter(needs_calibration, quantized_layers(shapes)))


def coverage(shapes: Shapes, rows: Mapping[str, int], runs: int) -> Coverage:
    """A layer that never ran, such as the last of an encoder that is read before it, does not count."""
    counts = [rows[layer] for layer in wanted_layers(shapes) if rows.get(layer)]
    fewest = min([*counts, MIN_ROWS])
    more_runs = math.ceil(runs * (MIN_ROWS - fewest) / fewest)
    return Coverage(sum(count >= MIN_ROWS for count in counts), len(counts), runs, more_runs)
