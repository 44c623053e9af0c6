"""The list of families, and which of them a file holds."""

from __future__ import annotations

import re
from collections.abc import Iterable

from . import flux, ltx, minimax_h3, others, qwen_image, stable_diffusion, text_encoders, wan, z_image
from .family import Family

# The first that matches under a prefix wins, so a family comes before the one whose blocks it borrows.
FAMILIES = (
    flux.HUNYUAN_VIDEO, flux.FLUX_3, flux.FLUX_2, flux.CHROMA, flux.FLUX_1,
    wan.WAN,
    qwen_image.QWEN_IMAGE, qwen_image.QWEN_IMAGE_2_1,
    z_image.FIBO_2, z_image.Z_IMAGE,
    ltx.LTX,
    stable_diffusion.SD3, stable_diffusion.SDXL,
    minimax_h3.MINIMAX_H3, *others.FAMILIES, minimax_h3.VAE,
    text_encoders.GPT_OSS, text_encoders.MING, text_encoders.T5, text_encoders.CLIP, text_encoders.LLAMA,
)  # fmt: skip


def identify(names: Iterable[str]) -> dict[str, Family]:
    """The families in a file, by prefix. An all-in-one checkpoint has several."""
    text = "\n".join(names)
    found: dict[str, Family] = {}
    for family in (family for family in FAMILIES if family.signature):
        for match in re.finditer(rf"(?<![^.\n])(?:{family.signature})$", text, re.MULTILINE):
            found.setdefault(text[text.rfind("\n", 0, match.start()) + 1 : match.start()], family)
    return found
