"""Calibrate on the pack's own inputs, quantize, and keep the result only if it beats the plain one.

Wrong statistics are worse than none, so both results are measured on prompts that were held back.
"""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ...ops.errors import counted
from ..host import compat
from ..host.progress import Stretch
from . import gathering
from .prompt_runs import PromptRuns, failing_as

Quantize = Callable[[Mapping[str, Path], Stretch], Any]  # from calibration files, by the prefix of their network


def _error(result: Any, runs: PromptRuns, reference: list[Tensor], progress: Stretch) -> float:
    outputs = runs.held_back(result, progress)
    compat.unload(compat.patcher_of(result))
    pairs = zip(outputs, reference, strict=True)
    return statistics.fmean(float((got - wanted).float().norm() / wanted.float().norm()) for got, wanted in pairs)


def calibrated(
    subject: Any,
    runs: PromptRuns,
    quantize: Quantize,
    can_gain: Callable[[Any], bool],
    progress: Stretch,
    for_budget: bool,
) -> tuple[Any, list[str]]:
    """The better result, and what to say about it. `can_gain` is asked about the plain result."""
    first, original, first_check, running, second, second_check, again = progress.split(3, 1, 1, 6, 7, 1, 1)
    plain = quantize({}, first)
    if not can_gain(plain):
        return plain, []
    with failing_as("the original does not run on a plain prompt"):
        reference = runs.held_back(subject, original)
    before = _error(plain, runs, reference, first_check)
    del plain  # it is quick to make again, and RAM holds the original too
    gc.collect()

    with gathering.temporary_folder() as folder:
        files, count = gathering.gather(subject, runs, folder, running, for_budget)
        result, prompts = quantize(files, second), counted(count, runs.noun)
    if not files:
        return result, [f"Not calibrated: {prompts} gave no layer usable statistics."]

    after = _error(result, runs, reference, second_check)
    figures = f"the error on held-back prompts is {after:.2%} with calibration and {before:.2%} without"
    if after < before:
        return result, [f"Calibrated on {prompts}, for {1 - after / before:.0%} less error: {figures}."]
    del result
    gc.collect()
    return quantize({}, again), [f"Not calibrated, because the {runs.noun}s gained nothing: {figures}."]
