"""The parts of a file that no input of Save holds, such as CLIP vision or LTX-2's audio VAE. They are copied."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import comfy.model_detection
import torch
from torch import nn

from ...kernels.log import warn_once
from ...ops.bounded_json import parse_object
from ...ops.errors import REDOWNLOAD, W6A8Error
from ...ops.files import integrity
from ...ops.sources import Source, open_source
from ..host import sampling_markers
from . import ltx_projection
from .model_origin import header_of, origin_of

_EMA = "model_ema."  # a trainer's second copy of the weights, which no loader reads


def _reopen(patcher: Any, network: nn.Module) -> Source | None:
    """The file that `network` was read from."""
    if (path := origin_of(patcher, network.state_dict()).path) is None:
        return None
    try:
        return open_source(path, rename=False)
    except W6A8Error as error:  # the model is in memory, and this may be the only way left to keep it
        warn_once(
            f"if {path.name} had parts for other loaders, such as an audio VAE or CLIP vision, they "
            f"are not saved: {error.problem}."
        )
        return None


def _with_copies(result: Source, original: Source, names: Collection[str]) -> Source:
    if not (copied := {name: original.tensors[name] for name in names if name not in result.tensors}):
        return result
    integrity.require_sound(original.files)
    stored = result.stored | {layer: held for layer, held in original.stored.items() if f"{layer}.weight" in copied}
    return replace(result, tensors=result.tensors | copied, stored=stored, states=result.states | original.states)


def _other_parts(original: Source, model: Any) -> list[str]:
    """What is left of a checkpoint when ComfyUI has taken its diffusion model, its VAE and its text encoders."""
    config, prefix = model.model_config, comfy.model_detection.unet_prefix_from_state_dict(original.tensors)
    if not any(prefix + name in original.tensors for name in model.diffusion_model.state_dict()):
        return []  # a diffusion model by itself
    left = {
        name: torch.empty(entry.spec.shape, device="meta")
        for name, entry in original.tensors.items()
        if not name.startswith((prefix, _EMA, *config.vae_key_prefix)) and name not in sampling_markers.NAMES
    }
    # In some families, it lies under the prefix of the text encoders.
    vision = [name for name in left if config.clip_vision_prefix and name.startswith(config.clip_vision_prefix)]
    config.process_clip_state_dict(left)  # it removes what it takes
    return [name for name in original.tensors if name in left or name in vision]


def with_other_parts(result: Source, patcher: Any) -> Source:
    """Those of the checkpoint that the MODEL was read from."""
    original = _reopen(patcher, patcher.model.diffusion_model)
    return _with_copies(result, original, _other_parts(original, patcher.model)) if original else result


def with_vae_config(result: Source, vae: Any) -> Source:
    """ComfyUI builds LTX's VAE by the header of its file, which need not be the model's file."""
    for origin in header_of(vae.patcher):
        if '"vae"' not in origin.metadata.get("config", ""):
            continue
        ours, theirs = (
            parse_object(metadata.get("config", "{}").encode(), "the config in its header", REDOWNLOAD)
            for metadata in (result.metadata, origin.metadata)
        )
        if "vae" in theirs and ours.get("vae") != theirs["vae"]:
            result = replace(result, metadata=result.metadata | {"config": json.dumps(ours | {"vae": theirs["vae"]})})
    return result


def has_projection(clip: Any) -> bool:
    """Whether this is LTX-2's text encoder, which ComfyUI loads from Gemma's file and a checkpoint."""
    return hasattr(clip.cond_stage_model, "text_embedding_projection")


def with_own_projection(result: Source, clip: Any, network: nn.Module) -> Source:
    """For Gemma's file, if the one that it was read from had it too."""
    original = _reopen(clip.patcher, network) if has_projection(clip) else None
    if original and ltx_projection.has_projection(original):
        return _with_copies(result, original, ltx_projection.projection_of(original).tensors)
    return result
