"""A budget for a loaded MODEL or CLIP counts all that Save would write of it."""

from __future__ import annotations

import math
from typing import Any

from ...ops.planning.budget import too_small
from ...ops.planning.options import Options
from ...ops.planning.planner import size_range
from ...ops.sources.base import Source
from . import compat, text_encoder_names


def _outside_plans(subject: Any, sources: dict[str, Source]) -> int:
    """The most bytes that saving adds to the planned files: tokenizers, longer names, wider biases, whole networks."""
    tokenizer = subject.tokenizer.state_dict() if hasattr(subject, "tokenizer") else {}
    total = 0
    for prefix, network in compat.networks(compat.patcher_of(subject)):
        total += sum(tensor.nbytes + 128 for tensor in tokenizer.values())
        if prefix not in sources:
            total += sum(tensor.nbytes + 128 + len(name) for name, tensor in network.state_dict().items())
            continue
        tensors = sources[prefix].tensors
        total += sum(
            5 * max(len(new) - len(old), 0) for old, new in text_encoder_names.file_names(list(tensors)).items()
        )
        biases = [entry.spec for name, entry in tensors.items() if name.endswith(".bias")]
        total += sum(4 * math.prod(bias.shape) - bias.nbytes for bias in biases)  # a layer may compute in float32
    return total


class SharedBudget:
    """One budget for all the networks of a CLIP. Each gets the same share of the way from its least to its most."""

    def __init__(self, subject: Any, sources: dict[str, Source], options: Options, budget: int) -> None:
        self._ranges = {prefix: size_range(source, options) for prefix, source in sources.items()}
        self.left = budget - _outside_plans(subject, sources)
        if (short := sum(least for least, _ in self._ranges.values()) - self.left) > 0:
            raise too_small(budget, budget + short).at(next(iter(sources.values())).name)

    def share(self, prefix: str) -> int:
        spare = self.left - sum(least for least, _ in self._ranges.values())
        spans = sum(most - least for least, most in self._ranges.values())
        least, most = self._ranges.pop(prefix)
        return least + (spare * (most - least) // spans if spans else spare)
