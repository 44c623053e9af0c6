"""A budget for a loaded MODEL or CLIP counts all that Save would write of it."""

from __future__ import annotations

from typing import Any

from ...ops.planning.budget import too_small
from ...ops.planning.budget_plan import budget_bytes, count_weights
from ...ops.planning.options import Options
from ...ops.planning.planner import size_range
from ...ops.sizes import Budget
from ...ops.sources.base import Source
from ..host import compat, text_encoder_names
from .model_source import model_source

# In a header: a tensor's entry and checksum, a record without those, and how often a packed layer is named.
_ENTRY_BYTES, _RECORD_BYTES, _MENTIONS = 160, 4096, 11


def outside_plans(subject: Any, sources: dict[str, Source]) -> int:
    """The most bytes that saving adds to the planned files: tokenizers, longer names, markers, whole networks."""
    tokenizer = subject.tokenizer.state_dict() if hasattr(subject, "tokenizer") else {}
    total = 3 * _ENTRY_BYTES  # the markers of a model that does not predict noise
    patcher = compat.patcher_of(subject)
    for prefix, network in compat.networks(patcher):
        total += sum(tensor.nbytes + _ENTRY_BYTES for tensor in tokenizer.values())
        if prefix not in sources:
            tensors = model_source(patcher, prefix, network).tensors
            total += _RECORD_BYTES + sum(entry.source_bytes + _ENTRY_BYTES + 2 * len(n) for n, entry in tensors.items())
            continue
        names = text_encoder_names.file_names(list(sources[prefix].tensors))
        total += sum(_MENTIONS * max(len(new) - len(old), 0) for old, new in names.items())
    return total


class SharedBudget:
    """One budget for all the networks of a CLIP. Each gets the same share of the way from its least to its most.

    `subject` is None for files that are not loaded yet.
    """

    def __init__(self, subject: Any, sources: dict[str, Source], options: Options, budget: Budget) -> None:
        self._ranges = {prefix: size_range(source, options) for prefix, source in sources.items()}
        counted = list(sources.values())
        if subject is not None:  # also the networks that stay as they are
            patcher = compat.patcher_of(subject)
            counted += [model_source(patcher, *named) for named in compat.networks(patcher) if named[0] not in sources]
        limit = budget_bytes(budget, counted)
        self.left = limit - (0 if subject is None else outside_plans(subject, sources))
        if (short := sum(least for least, _ in self._ranges.values()) - self.left) > 0:
            raise too_small(budget, limit + short, count_weights(counted)).at(counted[0].name)

    def share(self, prefix: str) -> int:
        spare = self.left - sum(least for least, _ in self._ranges.values())
        spans = sum(most - least for least, most in self._ranges.values())
        least, most = self._ranges.pop(prefix)
        return least + (spare * (most - least) // spans if spans else spare)
