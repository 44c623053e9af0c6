"""Refuse text encoder files that do not make an encoder of the chosen type, before minutes go into quantizing them.

`text_encoder_types` knows which encoders go with a type. Then ComfyUI loads stand-ins of the files' tensors into an
encoder without weights, which shows a file that has the names of such an encoder and another size.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.sd
import comfyui_version
import torch

from ...kernels import cache
from ...ops.errors import W6A8Error
from ...ops.sources.base import Source
from ..host import compat, stand_ins
from ..host.text_encoder_types import RECIPES, UNKNOWN, encoder_in, rules_out, types_for
from . import recognition

_TOKENIZERS = ("spiece_model", "tokenizer_json", "tekken_model")


def _label(encoder: str) -> str:
    return encoder.lower().replace("_xxl", "xxl")


def _described(name: str, encoder: str) -> str:
    alone = types_for([encoder])
    return f"{name} is a {encoder}" + (f", which loads alone as {' or '.join(alone)}" if alone else "")


def _wrong_type(kind: str, names: Sequence[str], encoders: Sequence[str]) -> W6A8Error:
    recipes = [recipe for recipe in RECIPES[kind] if len(recipe) == len(names)] or RECIPES[kind][:1]
    closest = max(recipes, key=lambda recipe: len(set(recipe) & set(encoders)))
    if set(encoders) < set(RECIPES[kind][0]):  # a file is missing
        closest = RECIPES[kind][0]
    misfits = [name for name, encoder in zip(names, encoders, strict=True) if encoder not in closest]

    problem = f"the type {kind} takes {' and '.join(map(_label, closest))} here"
    problem += f", and has no place for {' or '.join(misfits)}. " if misfits else ". "
    problem += "; ".join(map(_described, names, encoders))
    if not (fitting := types_for(encoders)):
        return W6A8Error(problem, "No type takes these files as they are: change them")
    remedy = f"type to {' or '.join(fitting)}"
    return W6A8Error(problem, f"Set {remedy}" if misfits else f"Add the other file, or set {remedy}")


def _trial_state(source: Source) -> stand_ins.State:
    tokenizers = {name: source.tensors[name].read() for name in _TOKENIZERS if name in source.tensors}
    return stand_ins.on_meta(stand_ins.state_of(source)) | tokenizers


def _empty_encoder(sources: Sequence[Source], kind: comfy.sd.CLIPType) -> Any:
    cpu = torch.device("cpu")
    options = compat.text_encoder_options() | {"custom_operations": stand_ins.Operations, "dtype": torch.bfloat16}
    options |= {"initial_device": stand_ins.META, "load_device": cpu, "offload_device": cpu}
    states = list(map(_trial_state, sources))
    return comfy.sd.load_text_encoder_state_dicts(states, clip_type=kind, model_options=options, disable_dynamic=True)


def _takes_nothing(clip: Any, source: Source) -> bool:
    state = stand_ins.on_meta(stand_ins.state_of(source))
    _, unexpected = clip.load_sd(dict(state))
    return len(unexpected) >= len(state)


def require_fitting(sources: Sequence[Source], kind: comfy.sd.CLIPType, projections: Sequence[Source] = ()) -> None:
    """`projections` is LTX-2's second file, if there is one."""
    names = [Path(source.name).name for source in sources]
    encoders = [encoder_in(stand_ins.state_of(source)) for source in sources]
    if rules_out(kind.name.lower(), encoders):
        raise _wrong_type(kind.name.lower(), names, encoders)
    if UNKNOWN not in encoders and all(source.is_quantized for source in sources):
        return  # there is no work to spare, and the trial builds a tokenizer, which takes a second or more
    states = [source.states for source in (*sources, *projections)]
    verdict = f"text encoders {states!a} fit {kind.name} in ComfyUI {comfyui_version.__version__}"
    if all(states) and cache.load(verdict):
        return

    try:
        clip = _empty_encoder([*sources, *projections], kind)
    except Exception as error:
        if not (mismatch := re.search(r"size mismatch for ([^:]+)", str(error))):
            return  # the real load then decides, with the real error
        problem = f"{' with '.join(names)} is not of the size that ComfyUI builds: {mismatch[1]} has another shape"
        raise W6A8Error(problem, "Use the text encoder that was published with your model") from None
    for source, encoder in zip(sources, encoders, strict=True):
        if encoder == UNKNOWN and _takes_nothing(clip, source):
            raise recognition.unrecognised(source.name, "text encoder")
    cache.store(verdict, b"yes")
