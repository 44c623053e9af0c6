"""Statistics of a file that no loader node has opened, so that its kind, and an encoder's type, must be worked out."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...ops.convert.pipeline import Conversion, Progress
from ...ops.sources import Source
from ...ops.sources.model_kinds import ModelKind, model_kind
from ..host import stand_ins
from ..host.progress import Stretch
from ..host.text_encoder_types import encoder_in, type_for_alone
from ..loading import building, recognition
from ..loading.reading import Read
from . import drafts


def _build(source: Source, files: list[Read]) -> list[Any]:
    kind = model_kind(source)
    if kind is ModelKind.TEXT_ENCODER:
        return [building.text_encoder(files, type_for_alone(encoder_in(stand_ins.state_of(source))))]
    (file,) = files
    return building.checkpoint(file).runnable if kind is ModelKind.CHECKPOINT else [building.diffusion_model(file)]


def _why_not(source: Source) -> str:
    if (kind := model_kind(source)) is ModelKind.TRANSFORMER_VAE:
        return "a VAE takes no prompt"
    is_known = kind is ModelKind.TEXT_ENCODER or recognition.holds_diffusion_model(source)
    return "" if is_known else "this ComfyUI does not recognise it"


@contextlib.contextmanager
def recorded(conversion: Conversion, show: Progress) -> Iterator[drafts.Recorded]:
    """The statistics are deleted afterwards."""
    if why_not := _why_not(conversion.source):
        yield drafts.Recorded((), why_not)
        return
    with tempfile.TemporaryDirectory(prefix="w6a8-") as folder:  # ComfyUI empties its own whenever it starts
        with torch.inference_mode():
            (found,) = drafts.record([conversion], partial(_build, conversion.source), Path(folder), Stretch(show))
        yield found
