"""Refuse text encoder files that do not make an encoder of the chosen type, before minutes go into quantizing them.

ComfyUI itself decides: it picks its class for the files, and loads stand-ins of their tensors into one without weights.
"""

from __future__ import annotations

import re
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.sd1_clip
import torch
from torch import Tensor

import nodes as host_nodes

from ...ops.errors import W6A8Error
from ...ops.sources.base import Source
from . import compat, stand_ins

State = dict[str, Tensor]


def _empty_model(states: list[State], kind: comfy.sd.CLIPType) -> Any:
    """It also renames the tensors of `states` as ComfyUI would. None where the class cannot be built like this."""

    def without_tokenizer(target: Any, model_options: dict[str, Any], **_: Any) -> Any:
        return target.clip(**target.params, device=stand_ins.META, dtype=torch.bfloat16, model_options=model_options)

    # A copy of ComfyUI's function that ends in the above. ComfyUI's own stays as it is.
    load = comfy.sd.load_text_encoder_state_dicts
    if "CLIP" not in load.__code__.co_names:  # another pack has wrapped it
        return None
    build = types.FunctionType(load.__code__, load.__globals__ | {"CLIP": without_tokenizer}, None, load.__defaults__)
    options = compat.text_encoder_options() | {"custom_operations": stand_ins.Operations}
    try:
        return build(states, clip_type=kind, model_options=options)
    except Exception:  # the real load then decides, with the real error
        return None


def _encoders(model: Any) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, comfy.sd1_clip.SDClipModel)}


def _takes(model: Any, state: State) -> bool:
    """Whether a part of `model` has the shapes of this file."""
    for module in model.modules():
        module.can_assign_sd = True
    zeros = {tensor.data_ptr() for tensor in state.values()}
    try:
        model.load_sd(dict(state))
    except (RuntimeError, AttributeError):  # another shape, or a part that this combination lacks
        return False
    return any(weight.dim() > 1 and weight.data_ptr() in zeros for weight in model.parameters())


def _fits_wholly(states: Sequence[State], kind: comfy.sd.CLIPType) -> bool:
    own = [dict(state) for state in states]
    if (model := _empty_model(own, kind)) is None or not all(_takes(model, state) for state in own):
        return False
    return all(any(not w.is_meta for w in part.transformer.parameters()) for part in _encoders(model).values())


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _described(source: Source, state: State) -> str:
    """With the types that the stock loader's own description gives for such a file."""
    name, found = Path(source.name).name, comfy.sd.detect_te_model(state)
    if found is None:
        return f"{name} is no text encoder that ComfyUI knows"
    recipes = re.findall(r"^(.+): (.+)$", vars(host_nodes)["CLIPLoader"].DESCRIPTION, re.MULTILINE)
    named = {_letters(kind) for kind, files in recipes if _letters(found.name) in _letters(files)}
    kinds = [kind for kind in comfy.sd.CLIPType if _letters(kind.name).replace("stablediffusion", "sd") in named]
    alone = [kind.name.lower() for kind in kinds if _fits_wholly([state], kind)]
    return f"{name} is a {found.name}" + (f", which loads alone as {' or '.join(alone)}" if alone else "")


def require_fitting(sources: Sequence[Source], kind: comfy.sd.CLIPType) -> None:
    states = [stand_ins.state_of(source) for source in sources]
    own = [dict(state) for state in states]
    if (model := _empty_model(own, kind)) is None:
        return
    misfits = [Path(source.name).name for source, state in zip(sources, own, strict=True) if not _takes(model, state)]
    if not misfits:
        return

    fitting = [other.name.lower() for other in comfy.sd.CLIPType if _fits_wholly(states, other)]
    if len(fitting) > len(comfy.sd.CLIPType) // 2:  # what ComfyUI builds for every type that it has no case for
        fitting = [name for name in fitting if name in ("stable_diffusion", "sd3")] or fitting
    wanted = " and ".join(_encoders(model))
    problem = f"the type {kind.name.lower()} takes {wanted} here, and has no place for {' or '.join(misfits)}. "
    problem += "; ".join(map(_described, sources, states))
    remedy = f"Set type to {' or '.join(fitting)}" if fitting else "No type takes these files as they are: change them"
    raise W6A8Error(problem, remedy)
