"""The patterns, by the torch function that each one looks at. One file holds those that make one kind of form."""

from __future__ import annotations

from typing import Any

from ..trace import Pattern
from . import activations, arithmetic, copies, layers, norms, rope, views

PATTERNS: dict[Any, Pattern] = {
    function: pattern
    for module in (activations, arithmetic, copies, layers, norms, rope, views)
    for pattern in module.PATTERNS
    for function in pattern.functions
}
