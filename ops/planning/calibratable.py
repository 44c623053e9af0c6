"""What calibration can do for a plan."""

from __future__ import annotations

from ..layer_kinds import is_bank, is_vocabulary
from ..layer_names import Shapes
from .plan import Plan


def calibratable_layers(plan: Plan) -> Shapes:
    """Those to be quantized whose inputs can be recorded."""
    converted = (planned for planned, _ in plan.conversions().values())
    return {one.name: one.shape for one in converted if not (is_vocabulary(one.name) or is_bank(one.name))}
