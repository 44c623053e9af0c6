"""Runs A, B and the references on one task, and sums up how far each is from A."""

from __future__ import annotations

import math
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.reports import verdict
from ..host import compat
from . import pictures, references
from .tasks import Denoising, Encoding
from .trial import Trial


def _difference(got: list[Tensor], expected: list[Tensor]) -> dict[str, float | None]:
    if any(b.shape != a.shape for a, b in zip(expected, got, strict=True)):
        raise W6A8Error("the two give outputs of different shapes", "Compare two versions of the same model")
    a, b = (torch.cat([output.flatten() for output in outputs]).double() for outputs in (expected, got))
    figures = {"error": (b - a).norm() / a.norm(), "cosine": a @ b / (a.norm() * b.norm())}
    return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN


def _summary(result: dict[str, Any]) -> str:
    line = f"{result['source']}: {result['verdict']}"
    if result["error"] is None or result["cosine"] is None:
        return line
    time = result["b"]["seconds"] / result["a"]["seconds"]
    difference = f"{result['error']:.2%}, cosine {result['cosine']:.5f}"
    return f"{line}. B differs from A by {difference}, and takes {time:.2f} of its time"


def compare(a: Any, b: Any, task: Denoising | Encoding, with_references: bool, vae: Any = None) -> dict[str, Any]:
    others, note = references.make(a) if with_references else ({}, "")
    bar = comfy.utils.ProgressBar(len(task.labels) * (2 + len(others) + (vae is not None)))

    def run(subject: Any, timed: bool = True) -> tuple[list[Tensor], dict[str, Any]]:
        task.run(trial := Trial(subject, bar, timed))
        return trial.outputs, trial.figures()

    expected, figures_a = run(a)
    got, figures_b = run(b)
    overall = _difference(got, expected)
    errors = {name: _difference(run(other, timed=False)[0], expected)["error"] for name, other in others.items()}
    result: dict[str, Any] = {
        "kind": "compare",
        "source": task.source,
        "device": compat.patcher_of(b).load_device.type,
        **overall,
        **verdict.judge(None if overall["cosine"] is None else overall["error"], errors)._asdict(),
        "a": figures_a,
        "b": figures_b,
        "references": [{"format": name, "error": error} for name, error in errors.items()],
        "references_note": note,
        "cases": [
            {"label": label} | _difference([one], [original])
            for label, one, original in zip(task.labels, got, expected, strict=True)
        ],
    }
    if vae is not None and isinstance(task, Denoising):
        latents = {"a": task.first_latent, "b": task.run_freely(Trial(b, bar, timed=False))}
        result["pictures"] = {side: pictures.save(vae, latent) for side, latent in latents.items()}
    return result | {"summary": _summary(result)}
