"""Name what nodes have done to a MODEL or CLIP that no file can hold. Its sampling is in `sampling_markers`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...kernels.log import warn_once
from ...ops.errors import listed
from . import compat, sampling_markers

_OWN = "w6a8_"  # the start of the keys of the pack's wrappers and patches, which do not change the model
_MOST_NAMED = 8


def _object_patches(patcher: Any) -> Iterator[str]:
    for name, patch in patcher.object_patches.items():
        is_default = patcher.is_clip and name == "manual_cast_dtype" and patch == torch.float32
        is_own = str(getattr(patch, "key", "")).startswith(_OWN)
        if not (is_default or is_own or name in sampling_markers.OBJECT_PATCHES):
            yield re.sub(r"\.\d+\b", ".*", name.removeprefix("diffusion_model."))


def _options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if name in ("transformer_options", "patches", "patches_replace"):
            yield from _options(value)
        else:
            yield str(name)


def _extensions(patcher: Any) -> Iterator[str]:
    for by_kind in (patcher.wrappers, patcher.callbacks):
        for kind, by_key in by_kind.items():
            yield from (str(key or kind) for key, held in by_key.items() if held and not str(key).startswith(_OWN))
    yield from patcher.injections
    yield from patcher.additional_models
    if patcher.weight_wrapper_patches:
        yield "weight wrappers"
    if patcher.hook_patches or patcher.forced_hooks:
        yield "hooks"


def _outside_networks(patcher: Any) -> Iterator[str]:
    """Patches are merged only into the networks, and LTX-2's text projection is in none."""
    prefixes = tuple(prefix for prefix, _ in compat.networks(patcher))
    return (f"the patch of {key}" for key in patcher.patches if not key.startswith(prefixes))


def _clip_settings(clip: Any) -> Iterator[str]:
    if clip.layer_idx is not None:
        yield f"the stop at layer {clip.layer_idx}"
    if clip.apply_hooks_to_conds:
        yield "hooks"
    yield from clip.tokenizer_options


def warn_of_changes(subject: Any) -> None:
    patcher = compat.patcher_of(subject)
    changes = [*_object_patches(patcher), *_options(patcher.model_options), *_extensions(patcher)]
    changes += [*_outside_networks(patcher), *(_clip_settings(subject) if patcher.is_clip else ())]
    if any(name.endswith(compat.ATTENTION_SETTING) for name in changes):
        warn_once("a LoRA's choice of attention kernels is not saved. Set the loader's attention input instead.")

    names = [name for name in dict.fromkeys(changes) if not name.endswith(compat.ATTENTION_SETTING)]
    if names:
        warn_once(
            f"no file can hold these changes to the {'CLIP' if patcher.is_clip else 'MODEL'}: "
            f"{listed(names, _MOST_NAMED)}. Put the nodes that made them after the loader."
        )
