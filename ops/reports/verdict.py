"""An error in words, by the errors that known formats give on the same model and inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

ALIKE = 1.2  # two errors within this factor are about the same
BROKEN = 0.5  # unrelated outputs of the same size differ by 1.41


class Verdict(NamedTuple):
    verdict: str
    broken: bool = False


def judge(error: float | None, references: Mapping[str, float | None]) -> Verdict:
    """Errors are relative to A's output, and None where they are not a number."""
    if error is None:
        return Verdict("An output is all zero, NaN or infinite", broken=True)
    if error == 0:
        return Verdict("B gives exactly the same output as A")
    if error >= BROKEN:
        return Verdict("B is broken, or is another model than A", broken=True)
    known = sorted((value, name) for name, value in references.items() if value)
    if not known:
        return Verdict("No verdict: no other format was measured")
    distance, nearest = min((abs(math.log(error / value)), name) for value, name in known)
    if distance <= math.log(ALIKE):
        return Verdict(f"B is about the same as {nearest}")
    ahead = [name for value, name in known if value < error]
    behind = [name for value, name in known if value > error]
    if not ahead:
        return Verdict(f"B is closer to A than {behind[0]}")
    if not behind:
        return Verdict(f"B is further from A than {ahead[-1]}")
    return Verdict(f"B is closer to A than {behind[0]}, but not as close as {ahead[-1]}")
