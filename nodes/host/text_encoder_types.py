"""Which text encoders each `type` takes.

ComfyUI cannot be asked: given a type that has no use for a file, it builds the encoder of another model, silently.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import comfy.sd

from .stand_ins import State

Recipe = tuple[str, ...]  # the encoder in each file, by its name in `comfy.sd.TEModel` or in `encoder_in`
UNKNOWN = "UNKNOWN"  # ComfyUI names none for the file. It may yet have a use for it


def _alone(*encoders: str) -> list[Recipe]:
    return [(encoder,) for encoder in encoders]


def _any_of(*encoders: str) -> list[Recipe]:
    return [recipe for count in range(len(encoders), 0, -1) for recipe in combinations(encoders, count)]


RECIPES: dict[str, list[Recipe]] = {
    "stable_diffusion": [("CLIP_L", "CLIP_G"), *_alone("CLIP_L", "CLIP_H", "CLIP_G", "T5_XL", "QWEN3_06B")],
    "stable_cascade": _alone("CLIP_G"),
    "sd3": _any_of("CLIP_L", "CLIP_G", "T5_XXL"),
    "stable_audio": _alone("T5_BASE", "T5_GEMMA"),
    "hunyuan_dit": [("BERT", "T5_XL")],
    "flux": [("CLIP_L", "T5_XXL"), *_alone("QWEN3_4B", "QWEN3_8B")],
    "mochi": _alone("T5_XXL"),
    "ltxv": _alone("T5_XXL", "GEMMA_3_12B"),
    "hunyuan_video": [("CLIP_L", "LLAMA3_8")],
    "pixart": _alone("T5_XXL"),
    "cosmos": _alone("T5_XXL_OLD"),
    "lumina2": _alone("GEMMA_2_2B", "GEMMA_3_4B", "GEMMA_3_4B_VISION", "QWEN3_4B"),
    "wan": _alone("UMT5_XXL"),
    "hidream": _any_of("CLIP_L", "CLIP_G", "T5_XXL", "LLAMA3_8"),
    "chroma": _alone("T5_XXL"),
    "ace": [("QWEN3_06B", "QWEN3_2B"), ("QWEN3_06B", "QWEN3_4B"), ("UMT5_BASE",)],
    "omnigen2": _alone("QWEN25_3B"),
    "qwen_image": _alone("QWEN25_7B", "QWEN3_4B", "QWEN3_06B"),  # workflows for Z-Image and Anima use it too
    "hunyuan_image": [("QWEN25_7B", "BYT5_SMALL_GLYPH"), ("QWEN25_7B",)],
    "hunyuan_video_15": [("QWEN25_7B", "BYT5_SMALL_GLYPH")],
    "ovis": _alone("QWEN3_2B"),
    "kandinsky5": [("CLIP_L", "QWEN25_7B")],
    "kandinsky5_image": [("CLIP_L", "QWEN25_7B")],
    "newbie": [("GEMMA_3_4B", "JINA_CLIP_2"), ("GEMMA_3_4B_VISION", "JINA_CLIP_2")],
    "flux2": _alone("MISTRAL3_24B", "MISTRAL3_24B_PRUNED_FLUX2", "MINISTRAL_3_3B", "QWEN3_4B", "QWEN3_8B"),
    "longcat_image": _alone("QWEN25_7B"),
    "cogvideox": _alone("T5_XXL"),
    "lens": _alone("GPT_OSS_20B"),
    "pixeldit": _alone("GEMMA_2_2B"),
    "ideogram4": _alone("QWEN3VL_8B", "QWEN3_8B"),
    "boogu": _alone("QWEN3VL_8B"),
    "krea2": _alone("QWEN3VL_4B"),
    "joyimage": _alone("QWEN3VL_8B"),
    "mage": _alone("QWEN3VL_4B"),
    "minimax": _alone("QWEN3VL_32B", "MINIMAX_MUSIC"),
}
# ComfyUI keeps adding uses of recent language models to these types, so no such pair is refused.
_GROWING_TYPES = ("stable_diffusion", "flux", "ltxv", "lumina2", "ace", "qwen_image", "flux2", "minimax")
_RECENT = ("QWEN3VL_", "QWEN35_", "GEMMA_4_")
_LISTED = {encoder for recipes in RECIPES.values() for recipe in recipes for encoder in recipe}

_DEFAULT_TYPE = "stable_diffusion"
_NEED_A_TYPE = ("T5_XXL", "UMT5_XXL")  # for any other file, ComfyUI builds its usual encoder under the default type
_MULTILINGUAL_TOKENS = 200_000  # UMT5 has 256,384, and T5 has 32,128


def encoder_in(state: State) -> str:
    """As ComfyUI names it, but for a few that it does not tell apart."""
    if "model.audio_decoder.projection.weight" in state:
        return "MINIMAX_MUSIC"
    if "bert.encoder.layer.0.attention.self.query.weight" in state:
        return "BERT"
    if "transformer.resblocks.0.ln_1.weight" in state:  # OpenCLIP's names, which ComfyUI changes first
        depth = sum(name.startswith("transformer.resblocks.") and name.endswith(".ln_1.weight") for name in state)
        return "CLIP_G" if depth > 30 else "CLIP_H" if depth > 22 else "CLIP_L"

    if (found := comfy.sd.detect_te_model(state)) is None:
        return UNKNOWN
    is_multilingual = len(state.get("shared.weight", ())) > _MULTILINGUAL_TOKENS
    return f"UM{found.name}" if is_multilingual and found.name in ("T5_BASE", "T5_XXL") else found.name


def types_for(encoders: Sequence[str]) -> list[str]:
    """The types that are made for just these encoders."""
    wanted = sorted(encoders)
    return [kind for kind, recipes in RECIPES.items() if wanted in map(sorted, recipes)]


def rules_out(kind: str, encoders: Sequence[str]) -> bool:
    """Whether the type has no use for these. A type or an encoder of a newer ComfyUI is never ruled out."""
    are_known = all(encoder in _LISTED or encoder.startswith(_RECENT) for encoder in encoders)
    if kind not in RECIPES or not are_known or kind in types_for(encoders):
        return False
    if kind in _GROWING_TYPES and any(encoder.startswith(_RECENT) for encoder in encoders):
        return False
    if kind == _DEFAULT_TYPE and len(encoders) == 1:
        return encoders[0] in _NEED_A_TYPE
    if kind == _DEFAULT_TYPE and len(encoders) > 2:  # the stock loaders for three and four files have no type
        return not types_for(encoders)
    return True


def type_for_alone(encoder: str) -> str:
    """One under which ComfyUI builds this encoder with no other file."""
    return types_for([encoder])[0] if encoder in _NEED_A_TYPE else _DEFAULT_TYPE
