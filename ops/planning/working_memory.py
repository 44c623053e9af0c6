"""The VRAM that a model needs beside its weights, where there is no ComfyUI to ask. A family is one row.

These are the estimates by which ComfyUI decides how much of a model stays on the card.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..families.table import identify
from ..sizes import OutputSize
from ..sources.base import Source

PICTURE, VIDEO = OutputSize(1024, 1024), OutputSize(832, 480, 81)
_BYTES_A_POSITION = 0.02 * 2**20  # of the latent, at a factor of 1, in 16 bits and with flash attention
_TEXT_FAMILIES = {"T5/UMT5", "CLIP", "Llama/Qwen/Gemma"}


class Need(NamedTuple):
    purpose: str  # such as "a 1024x1024 picture"
    unfused: int  # bytes
    fused_share: float = 1.0  # of that, where every block has a packed layer

    @property
    def fused(self) -> int:
        return round(self.unfused * self.fused_share)


TEXT_ENCODER = Need("a long prompt", 2_000_000_000)  # ComfyUI's largest estimate, which is for LTX-2's Gemma


class _Row(NamedTuple):
    family: str
    factor: float
    pixels: int = 8  # along a side of one latent position
    frames: int = 0  # in one latent position; 0 for a model that makes pictures
    width_of: str = ""  # the end of a weight's name. `factor` is then for each of its columns
    fused_share: float = 1.0
    marked_by: tuple[str, int | None] | None = None  # the end of a weight's name, and its rows


# The first row that fits wins.
_ROWS = (
    _Row("Flux.1", 3.1),
    _Row("Flux.2", 12.4 / 2604, pixels=16, width_of="double_blocks.0.img_attn.qkv.weight"),
    _Row("Chroma", 3.2),
    _Row("Qwen-Image", 1.8),
    _Row("Z-Image", 2.8),
    _Row("Krea2", 2.2),
    _Row("SD3", 1.6),
    _Row("SDXL", 0.8),
    _Row("Wan", 1 / 2222, 16, 4, "head.head.weight", 0.75, marked_by=("head.head.weight", 192)),  # 2.2's 5B
    _Row("Wan", 1 / 2222, 8, 4, "head.head.weight", 0.75),
    _Row("LTX", 0.077 * 128, 32, 8, marked_by=("audio_patchify_proj.weight", None)),
    _Row("LTX", 5.5 / 2048, 32, 8, "transformer_blocks.0.attn2.to_k.weight", 0.75),
    _Row("HunyuanVideo", 1.8, 8, 4),
    _Row("MiniMax-H3", 0.114 * 32, 16, 4),
)


def _shape(source: Source, ending: str) -> tuple[int, ...]:
    name = next((name for name in source.tensors if name.endswith(ending)), None)
    if name is None:
        return ()
    stored = source.stored.get(name.removesuffix(".weight"))
    return stored.shape if stored else source.tensors[name].spec.shape


def _fits(row: _Row, source: Source) -> bool:
    if row.width_of and len(_shape(source, row.width_of)) != 2:
        return False
    if not row.marked_by:
        return True
    ending, rows = row.marked_by
    return bool(shape := _shape(source, ending)) and rows in (None, shape[0])


def _families(source: Source) -> set[str]:
    return {family.name for family in identify(source.tensors).values()}


def _row(source: Source) -> _Row | None:
    families = _families(source)
    return next((row for row in _ROWS if row.family in families and _fits(row, source)), None)


def usual_size(source: Source) -> OutputSize:
    return VIDEO if (row := _row(source)) and row.frames else PICTURE


def latent_extent(size: OutputSize, pixels: int, frames: int) -> tuple[int, int, int]:
    """Frames, height and width. The first frame has a position of its own."""
    return (size.frames - 1) // max(frames, 1) + 1, math.ceil(size.height / pixels), math.ceil(size.width / pixels)


def estimate(source: Source, size: OutputSize | None = None) -> Need:
    row, size = _row(source), size or usual_size(source)
    if row is None and (families := _families(source)) and families <= _TEXT_FAMILIES:
        return TEXT_ENCODER
    purpose = str(size) if row else f"{size} (a guess, as this family is not in the pack's table)"
    row = row or (_Row("", 1.8, 8, 4) if size.frames > 1 else _ROWS[0])
    factor = row.factor * (_shape(source, row.width_of)[1] if row.width_of else 1)
    positions = math.prod(latent_extent(size, row.pixels, row.frames))
    return Need(purpose, round(positions * factor * _BYTES_A_POSITION), row.fused_share)
