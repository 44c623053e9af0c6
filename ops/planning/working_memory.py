"""The VRAM that a model needs beside its weights, where there is no ComfyUI to ask.

These are the estimates by which ComfyUI decides how much of a model stays on the card.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..families.family import Memory
from ..families.table import identify
from ..sizes import OutputSize
from ..sources.base import Source

PICTURE, VIDEO = OutputSize(1024, 1024), OutputSize(832, 480, 81)
_BYTES_A_POSITION = 0.02 * 2**20  # of the latent, at a factor of 1, in 16 bits and with flash attention


class Need(NamedTuple):
    purpose: str  # such as "a 1024x1024 picture"
    unfused: int  # bytes
    fused_share: float = 1.0  # of that, where every block has a packed layer

    @property
    def fused(self) -> int:
        return round(self.unfused * self.fused_share)


TEXT_ENCODER = Need("a long prompt", 2_000_000_000)  # ComfyUI's largest estimate, which is for LTX-2's Gemma


def _shape(source: Source, ending: str) -> tuple[int, ...]:
    name = next((name for name in source.tensors if name.endswith(ending)), None)
    if name is None:
        return ()
    stored = source.stored.get(name.removesuffix(".weight"))
    return stored.shape if stored else source.tensors[name].spec.shape


def _fits(memory: Memory, source: Source) -> bool:
    if memory.width_of and len(_shape(source, memory.width_of)) != 2:
        return False
    if not memory.marked_by:
        return True
    ending, rows = memory.marked_by
    return bool(shape := _shape(source, ending)) and rows in (None, shape[0])


def _memory(source: Source) -> Memory | None:
    known = (memory for family in identify(source.tensors).values() for memory in family.memory)
    return next((memory for memory in known if _fits(memory, source)), None)


def usual_size(source: Source) -> OutputSize:
    return VIDEO if (memory := _memory(source)) and memory.frames else PICTURE


def latent_extent(size: OutputSize, pixels: int, frames: int) -> tuple[int, int, int]:
    """Frames, height and width. The first frame has a position of its own."""
    return (size.frames - 1) // max(frames, 1) + 1, math.ceil(size.height / pixels), math.ceil(size.width / pixels)


def estimate(source: Source, size: OutputSize | None = None) -> Need:
    families, size = identify(source.tensors).values(), size or usual_size(source)
    if families and all(family.is_text_encoder for family in families):
        return TEXT_ENCODER
    memory, purpose = _memory(source), str(size)
    if memory is None:
        memory = Memory(1.8, frames=4) if size.frames > 1 else Memory(3.1)  # those of HunyuanVideo and Flux.1
        purpose += " (a guess, as this family is not in the pack's table)"
    factor = memory.factor * (_shape(source, memory.width_of)[1] if memory.width_of else 1)
    positions = math.prod(latent_extent(size, memory.pixels, memory.frames))
    return Need(purpose, round(positions * factor * _BYTES_A_POSITION), memory.fused_share)
