"""Runs A, B and the references on one task, and sums up how far each is from A."""

from __future__ import annotations

import math
import uuid
from pathlib import Path
from typing import Any

import comfy.utils
import folder_paths
import torch
from PIL import Image
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.reports.comparison import Case, Comparison, Reference, Side
from ..host import compat
from . import mismatches, references
from .tasks import Denoising, Encoding, Trial


def _save_picture(vae: Any, latent: Any) -> str:
    """The first picture of a batch, or the middle frame of a video. Returns its name in ComfyUI's temp folder."""
    with mismatches.explained("the VAE cannot decode these models' latents", mismatches.RIGHT_VAE):
        frames = vae.decode(mismatches.visual(latent)[:1])
    frames = frames.flatten(end_dim=-4)
    pixels = (255 * frames[len(frames) // 2].float().nan_to_num().clamp(0, 1)).round().to("cpu", torch.uint8)
    path = Path(folder_paths.get_temp_directory(), f"w6a8_compare_{uuid.uuid4().hex}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.numpy()).save(path)
    return path.name


def _difference(got: list[Tensor], expected: list[Tensor]) -> list[float | None]:
    """The error and the cosine."""
    if any(b.shape != a.shape for a, b in zip(expected, got, strict=True)):
        raise W6A8Error("the two give outputs of different shapes", mismatches.SAME_MODEL)
    a, b = (torch.cat([output.flatten() for output in outputs]).double() for outputs in (expected, got))
    figures = (b - a).norm() / a.norm(), a @ b / (a.norm() * b.norm())
    return [float(value) if math.isfinite(value) else None for value in figures]  # JSON has no NaN


def compare(
    a: Any, b: Any, names: list[str], task: Denoising | Encoding, with_references: bool, vae: Any = None
) -> Comparison:
    others, note = references.make(a) if with_references else ({}, "")
    bar = comfy.utils.ProgressBar(len(task.labels) * (2 + len(others) + (vae is not None)))

    def run(subject: Any, name: str = "", timed: bool = True) -> tuple[list[Tensor], Side]:
        task.run(trial := Trial(subject, bar, timed))
        return trial.outputs, trial.figures(name)

    with mismatches.explained(f"A cannot run on {task.inputs}", task.remedy):
        expected, side_a = run(a, names[0])
    with mismatches.explained(f"A runs on {task.inputs}, and B does not", mismatches.SAME_MODEL):
        got, side_b = run(b, names[1])
    error, cosine = _difference(got, expected)
    rivals = [Reference(name, _difference(run(other, timed=False)[0], expected)[0]) for name, other in others.items()]
    cases = [Case(label, *_difference([got[i]], [expected[i]])) for i, label in enumerate(task.labels)]
    saved = None
    if vae is not None and isinstance(task, Denoising):
        latents = {"a": task.first_latent, "b": task.run_freely(Trial(b, bar, timed=False))}
        saved = {side: _save_picture(vae, latent) for side, latent in latents.items()}
    device = compat.patcher_of(b).load_device.type
    return Comparison(task.source, device, error, cosine, side_a, side_b, rivals, note, cases, saved)
