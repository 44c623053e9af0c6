"""What a diffusion model takes, found from the model alone: the shape of its latent and the widths of a prompt.

ComfyUI knows the latent. It does not know the widths, so those that the model mentions are tried until a step runs.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from comfy.nested_tensor import NestedTensor

from ...ops.families.table import identify

_TEXT = re.compile(r"context|caption|cap_|text|txt|cross_?att|joint_att|llm|cond|y_embedder|attn2\.to_k")
_POOLED = re.compile(r"vec_in|vector_in|pooled|adm_in")
_USUAL_POOLED = (768, 1280)  # of CLIP-L and CLIP-G
_NARROWEST, _WIDEST, _MOST_WIDTHS = 64, 1 << 17, 64
_FRAMES = 3  # of a video's latent
_LENGTH = 256  # of a latent of sound or of a shape, and of a video's sound

# Where picture and sound are sampled together, ComfyUI's latent format describes neither. By the name of its class:
# the picture's channels, and the sound's shape.
_WITH_SOUND = {"LTXAV": (128, (8, _LENGTH // 2, 16)), "MiniMaxH3AV": (24, (32, 2, _LENGTH // 2))}


class PromptShape(NamedTuple):
    width: int
    pooled: int

    def conditioning(self, tokens: int, strength: float, pooled_strength: float, seed: int) -> list[Any]:
        """Noise of these standard deviations. At 0, it is an empty prompt."""
        generator = torch.Generator().manual_seed(seed)
        text = torch.randn(1, tokens, self.width, generator=generator) * strength
        pooled = torch.randn(1, self.pooled, generator=generator) * pooled_strength
        return [[text, {"pooled_output": pooled, "attention_mask": torch.ones(1, tokens, dtype=torch.int64)}]]


def empty_latent(model: Any, side: int) -> dict[str, Any]:
    """For a MODEL: of a square picture with about this many pixels a side, a short video, or a short sound."""
    latent = model.get_model_object("latent_format")
    positions = 4 * math.ceil(side / latent.spacial_downscale_ratio / 4)
    extent: tuple[int, ...] = (_LENGTH,) if latent.latent_dimensions == 1 else (positions, positions)
    if latent.latent_dimensions == 3:
        extent = (_FRAMES if _makes_video(model) else 1, *extent)
    for kind in type(latent).__mro__:
        if kind.__name__ in _WITH_SOUND:
            channels, sound = _WITH_SOUND[kind.__name__]
            return {"samples": NestedTensor([torch.zeros(1, channels, *extent), torch.zeros(1, *sound)])}
    return {"samples": torch.zeros(1, latent.latent_channels, *extent)}


def _makes_video(model: Any) -> bool:
    """Picture models such as Qwen-Image borrow a video's latent. Every video model also takes a single frame."""
    families = identify([name for name, _ in model.model.diffusion_model.named_parameters()]).values()
    return any(memory.frames for family in families for memory in family.memory)


def _mentioned(model: Any) -> list[tuple[str, int]]:
    """Each number of the model's settings and the input width of each of its layers, with its name."""
    network = model.model.diffusion_model
    settings = [*model.model.model_config.unet_config.items(), *vars(network).items()]
    layers = [(name, getattr(module, "in_features", None)) for name, module in network.named_modules()]
    return [(name, value) for name, value in (*settings, *layers) if type(value) is int]


def _widths(numbers: Iterable[int]) -> list[int]:
    return list(dict.fromkeys(number for number in numbers if _NARROWEST <= number <= _WIDEST))[:_MOST_WIDTHS]


def prompt_shapes(model: Any) -> Iterator[PromptShape]:
    """Those that a MODEL may take, the likeliest first."""
    mentioned = _mentioned(model)
    text = list(dict.fromkeys(value for name, value in mentioned if _TEXT.search(name)))
    wide, counts = _widths(text), [value for value in text if 1 < value < _NARROWEST]
    # Krea 2 takes the states of several layers of its encoder, and LTX-2 two prompts side by side.
    stacked = (width * count for width in wide for count in counts)
    joined = map(sum, itertools.combinations_with_replacement(wide, 2))
    widths = _widths(itertools.chain(wide, stacked, joined, (value for _, value in mentioned)))
    pooled = _widths(itertools.chain((value for name, value in mentioned if _POOLED.search(name)), _USUAL_POOLED))
    return (PromptShape(width, one) for width in widths for one in pooled)
