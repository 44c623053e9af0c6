"""comfy-kitchen's operations, as a trace sees them."""

from __future__ import annotations

from typing import Any

import comfy_kitchen  # noqa: F401  (which registers them)
import torch


def kitchen_ops(*names: str) -> list[Any]:
    """Those that this version has."""
    return [getattr(torch.ops.comfy_kitchen, name) for name in names if hasattr(torch.ops.comfy_kitchen, name)]
