"""Have ComfyUI build a MODEL, a CLIP or a whole checkpoint of files that are read, and put the pack's layers in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.sd
import folder_paths

from ...ops.formats import MARKER
from ...ops.sources import Source
from ..host import compat
from . import conversions, ltx_projection, recognition
from .model_copy import int8_networks, take_over
from .model_origin import HEADER
from .reading import Read


class Checkpoint(NamedTuple):
    model: Any
    clip: Any
    vae: Any

    @property
    def runnable(self) -> list[Any]:
        return [self.model] if self.clip is None else [self.model, self.clip]


def _finish(patcher: Any, files: Sequence[Read], weight_only: bool = False, chosen: bool = True) -> None:
    """`chosen` makes Save keep the formats that it has, even if a budget left every layer unquantized."""
    # ComfyUI does not round the activations of an INT8 encoder. The pack's kernels would, which adds error.
    as_in_stock = patcher.is_clip and any(file.is_left_in_8_bits for file in files)
    take_over(patcher, weight_only, int8_networks(patcher) if as_in_stock else ())
    patcher.set_attachments(HEADER, tuple(replace(file.origin, chosen=chosen) for file in files))
    patcher.set_attachments(conversions.REPORTS, [file.report for file in files])


def diffusion_model(file: Read) -> Any:
    model = comfy.sd.load_diffusion_model_state_dict(file.state, metadata=file.origin.metadata)
    if model is None:
        raise recognition.unrecognised(file.path)
    _finish(model, [file])
    return model


def text_encoder(
    files: Sequence[Read], kind: str, projections: Sequence[Source] = (), weight_only: bool = False
) -> Any:
    """`kind` is the loader's `type`."""
    clip = comfy.sd.load_text_encoder_state_dicts(
        [*(file.state for file in files), *map(ltx_projection.read, projections)],
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        clip_type=comfy.sd.CLIPType[kind.upper()],
        model_options=compat.text_encoder_options(),
    )
    _finish(clip.patcher, files, weight_only)
    return clip


def checkpoint(file: Read, weight_only: bool = False) -> Checkpoint:
    bundled = any(key.endswith(MARKER) and not key.startswith("model.") for key in file.state)
    loaded = comfy.sd.load_state_dict_guess_config(
        file.state,
        embedding_directory=folder_paths.get_folder_paths("embeddings"),
        te_model_options=compat.text_encoder_options() if bundled else {},
        metadata=file.origin.metadata,
    )
    if loaded is None:
        raise recognition.unrecognised(file.path)
    parts = Checkpoint(*loaded[:3])
    _finish(parts.model, [file])
    if parts.clip is not None:
        _finish(parts.clip.patcher, [file], weight_only, chosen="CLIP" not in file.families)  # never planned
    return parts
