"""What the small models share."""

from __future__ import annotations

from typing import Any

import torch

from ..families import Config, Draw, Shape, Size

TEXT = (8, 256)


def small(config: Config, latent: Shape, text: Shape = TEXT, batch: int = 2, audio: Shape = ()) -> dict[str, Size]:
    """The `sizes` of a family that has no other. ComfyUI's detection takes most of these widths as fixed."""
    return {"small": Size(config, latent, text, batch, audio, detected=False)}


def guidance(draw: Draw) -> dict[str, Any]:
    """The embedding takes a thousand times the value, which BF16 holds exactly."""
    return {"guidance": torch.full_like(draw(), 4.0)}


def token_count(draw: Draw, size: Size) -> dict[str, Any]:
    return {"num_tokens": size.text[0]}


def all_tokens(draw: Draw, count: int) -> torch.Tensor:
    """A mask that hides none."""
    return torch.ones_like(draw(count), dtype=torch.long)
