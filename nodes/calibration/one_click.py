"""Calibrate on the pack's own prompts, quantize, and keep the result only if it beats the plain one.

Wrong statistics are worse than none, so both results are measured on prompts that were held back.
"""

from __future__ import annotations

import contextlib
import gc
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import folder_paths
from torch import Tensor

from ...ops.calibration.coverage import coverage, wanted_layers
from ...ops.errors import W6A8Error
from ...ops.quantize.hessian import MIN_ROWS
from ..host import compat
from . import recording
from .prompt_runs import PromptRuns

Quantize = Callable[[Mapping[str, Path]], Any]  # from calibration files, by the prefix of their network
_AMPLE_ROWS = 2 * MIN_ROWS


class CannotRunError(W6A8Error):
    """The original fails on a prompt, so nothing can be recorded."""


def _reference(subject: Any, runs: PromptRuns) -> list[Tensor]:
    try:
        return runs.held_back(subject)
    except Exception as error:  # a model raises anything on inputs that are not its own. Cancel is no Exception
        reason = str(error).partition("\n")[0]
        problem = f"the original does not run on a plain prompt ({type(error).__name__}: {reason:.200})"
        raise CannotRunError(problem, "Check that the inputs are those that you generate with") from error


def _error(result: Any, runs: PromptRuns, reference: list[Tensor]) -> float:
    outputs = runs.held_back(result)
    compat.unload(compat.patcher_of(result))
    pairs = zip(outputs, reference, strict=True)
    return statistics.fmean(float((got - wanted).float().norm() / wanted.float().norm()) for got, wanted in pairs)


def _record(subject: Any, runs: PromptRuns, folder: Path) -> tuple[dict[str, Path], int]:
    """The files in which some layer has enough rows, and the number of prompts."""
    patcher = compat.patcher_of(subject)
    networks = dict(compat.networks(patcher))
    shapes = {prefix: recording.shapes_of(network) for prefix, network in networks.items()}
    probes = {prefix: recording.probes_of(network) for prefix, network in networks.items()}
    with contextlib.ExitStack() as stack:
        recorders = {
            prefix: stack.enter_context(recording.listening(network, patcher.load_device))
            for prefix, network in networks.items()
        }

        def has_enough() -> bool:
            rows = {prefix: recorder.distinct_rows() for prefix, recorder in recorders.items()}
            counts = (rows[prefix][layer] for prefix in rows for layer in wanted_layers(shapes[prefix]))
            return not any(0 < count < _AMPLE_ROWS for count in counts)

        prompts = runs.record(subject, has_enough)
    compat.unload(patcher)
    files = {}
    for prefix, recorder in recorders.items():
        path = folder / f"built-in prompts.{prefix}safetensors"
        useful = coverage(shapes[prefix], recorder.rows, 1).enough
        if useful and recording.add_to_file(path, recorder, networks[prefix], probes[prefix]):
            files[prefix] = path
    return files, prompts


def calibrated(
    subject: Any, runs: PromptRuns, quantize: Quantize, can_gain: Callable[[Any], bool]
) -> tuple[Any, list[str]]:
    """The better result, and what to say about it. `can_gain` is asked about the plain result."""
    plain = quantize({})
    if not can_gain(plain):
        return plain, []
    reference = _reference(subject, runs)
    before = _error(plain, runs, reference)
    del plain  # it is quick to make again, and RAM holds the original too
    gc.collect()

    (temporary := Path(folder_paths.get_temp_directory())).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=temporary) as folder:
        files, prompts = _record(subject, runs, Path(folder))
        result = quantize(files)
    if not files:
        return result, [f"Not calibrated: {prompts} built-in prompts gave no layer usable statistics."]

    after = _error(result, runs, reference)
    figures = f"the error on held-back prompts is {after:.2%} with calibration and {before:.2%} without"
    if after < before:
        return result, [
            f"Calibrated on {prompts} built-in prompts, for {1 - after / before:.0%} less error: {figures}."
        ]
    del result
    gc.collect()
    return quantize({}), [f"Not calibrated, because the built-in prompts gained nothing: {figures}."]
