"""Refuse what is no model to quantize, and weights that are not numbers."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...kernels.log import printable, warn_once
from ..errors import W6A8Error, errors_at
from ..formats import Entry
from .base import Source
from .model_kinds import ModelKind, model_kind

_VALUES = re.compile(r"(^|\.)(weight\w*|bias)$")  # other tensors may be masks, which hold infinities
# Many SDXL finetunes have NaN in a CLIP layer that is never run. Neither these nor the EMA copy are quantized.
_UNUSED = ("conditioner.", "cond_stage_model.", "model_ema.")


def refuse_other_kinds(source: Source) -> None:
    kind = model_kind(source)
    if kind is ModelKind.LORA:
        raise W6A8Error("this is a LoRA, not a model", "Convert the model that it is for, and load the LoRA on top")
    if not kind.loads_quantized:
        why = "has nothing to gain from 6 bits" if kind is ModelKind.CONVOLUTIONAL_VAE else "no loader opens quantized"
        raise W6A8Error(f"this is {kind.noun}, which {why}", f"Use it as it is, with {kind.loader}")


def _is_finite(tensor: Tensor) -> bool:
    if tensor.element_size() == 1:
        floats = tensor.view(torch.float8_e4m3fn) if tensor.dtype == torch.uint8 else tensor
        return all(piece.float().isfinite().all() for piece in floats.reshape(-1).split(1 << 20))
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def _read_finite(file: str, name: str, entry: Entry, near: torch.device) -> Tensor:
    layer, _, part = name.rpartition(".")
    with errors_at(file, layer):
        tensor = entry.read(near)
    if not _is_finite(tensor):
        problem = f"its {part} holds NaN or infinite values"
        if not name.startswith(_UNUSED):
            raise W6A8Error(problem, "Download or export the model again", file=file, layer=layer)
        warn_once(printable(f"{file}: layer {layer}: {problem}. It is copied as it is."))
    return tensor


def _checking(file: str, name: str, entry: Entry) -> Entry:
    is_float = entry.spec.dtype.is_floating_point or name.endswith(".weight_s_rel")  # some store it as bytes
    if not (is_float and entry.spec.nbytes and _VALUES.search(name)):
        return entry
    layer = name.rpartition(".")[0]
    parts = entry.as_stored and {part: _checking(file, f"{layer}.{part}", one) for part, one in entry.as_stored.items()}
    return replace(entry, load=partial(_read_finite, file, name, entry), as_stored=parts)


def require_finite(source: Source) -> None:
    """Make each weight, scale and bias check itself when it is read."""
    source.tensors = {name: _checking(source.name, name, entry) for name, entry in source.tensors.items()}
