"""Say why a keep or include pattern changed nothing."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..sources.base import Source
from .options import Options
from .plan import Plan


def pattern_help(pattern: str, layers: Sequence[str]) -> str:
    """For a pattern that matches none of `layers`."""
    words = {word.lower(): word for layer in layers for word in re.split(r"[.\d]+", layer) if word}
    close = difflib.get_close_matches(pattern.lower()[:100], words, n=1, cutoff=0.5)
    guess = f"Did you mean {words[close[0]]!r}? " if close else ""
    example = f", such as {layers[len(layers) // 2]}" if layers else ""
    return f"{guess}Write a part of a layer's name{example}. Inspect and --dry-run list them all."


def pattern_notes(plan: Plan, source: Source, options: Options) -> Iterator[str]:
    for name, pattern in (("keep", options.keep), ("include", options.include)):
        if not pattern:
            continue
        start = f"The {name} pattern {pattern!r}"
        if matched := [planned for planned in plan.layers if re.search(pattern, planned.name)]:
            if name == "include" and not any(planned.format for planned in matched):
                reasons = Counter(planned.reason for planned in matched)
                causes = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common())
                yield f"{start} changes nothing. The layers that it matches stay as they are: {causes}."
        elif other := next((tensor for tensor in source.tensors if re.search(pattern, tensor)), None):
            cause = "Patterns see names without .weight, and only those of Linear layers, embeddings and expert banks"
            yield f"{start} matches no layer, only tensors such as {other}. {cause}."
        else:
            yield f"{start} matches no layer. {pattern_help(pattern, [planned.name for planned in plan.layers])}"
