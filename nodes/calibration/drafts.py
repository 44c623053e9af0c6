"""Statistics of a model that is only a file so far.

They are recorded on a draft: the model quantized without data. It sees nearly what the original would, and it runs
wherever the result will, so the original need fit neither the card nor the RAM.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management

from ...ops.calibration.stats_file import CalibrationFile, Statistics
from ...ops.convert.pipeline import WORK_VRAM, Conversion
from ...ops.formats import W4A8, W6A8
from ...ops.formats.entry import CPU
from ...ops.layer_names import Shapes, match_layers
from ...ops.planning.calibratable import calibratable_layers
from ...ops.planning.planner import make_plan
from ...ops.quantize.hessian import MIN_ROWS
from .. import patch_switches
from ..host import compat
from ..host.progress import Stretch
from ..loading import reading
from ..loading.reading import Read
from . import gathering, recording
from .prompt_runs import CannotRunError, failing_as, runs_for

Build = Callable[[list[Read]], Sequence[Any]]  # each MODEL and CLIP that ComfyUI makes of these files

_RAM_SHARE = 0.7  # of what is free. A draft that would take more gets 4 bits
_NOTHING_USABLE = "running it gave no usable statistics"


class Recorded(NamedTuple):
    """For one of the files."""

    files: tuple[CalibrationFile, ...]
    problem: str  # why there are none, or none for one of its networks


def _draft(conversion: Conversion, progress: Stretch) -> Read:
    source, options = conversion.source, conversion.options
    if calibratable_layers(conversion.plan):
        options = replace(options, format=W6A8.option, budget=None, effort="fast")
    plan = make_plan(source, options)
    if plan.conversions() and plan.file_size(source) > _RAM_SHARE * comfy.model_management.get_free_memory(CPU):
        plan = make_plan(source, options := replace(options, format=W4A8.option, budget=None))
    comfy.model_management.free_memory(WORK_VRAM, options.work_device())
    return reading.read(reading.Job(Conversion(source, plan, options), None), 0, progress)


def _has_any(subject: Any, wanted: Sequence[Shapes]) -> bool:
    networks = [recording.shapes_of(network) for _, network in compat.networks(compat.patcher_of(subject))]
    return any(match_layers(shapes, layers) for shapes in networks for layers in wanted)


def _run(
    drafts: list[Read], build: Build, wanted: Sequence[Shapes], folder: Path, progress: Stretch, for_budget: bool
) -> tuple[list[Path], list[str]]:
    """The files of statistics, and what went wrong. Only what has some of the `wanted` layers is run."""
    try:
        with failing_as("ComfyUI cannot build it"), patch_switches.left_out("fused_blocks"):  # hooks undo fusing
            subjects = [subject for subject in build(drafts) if _has_any(subject, wanted)]
    except CannotRunError as error:
        return [], [error.problem]
    drafts.clear()

    files, problems = list[Path](), []
    for subject, stretch in zip(subjects, progress.split(*(1 for _ in subjects)), strict=True):
        try:
            with failing_as("running it failed"):
                files += gathering.gather(subject, runs_for(subject), folder, stretch, for_budget).files.values()
        except CannotRunError as error:
            problems.append(error.problem)
        finally:
            compat.unload(compat.patcher_of(subject))
    return files, problems


def _serves(recorded: Statistics, conversion: Conversion) -> bool:
    """Whether it is of a network in this file, and has enough rows for one of the layers that are to be quantized."""
    names = match_layers(recorded.shapes, {planned.name: planned.shape for planned in conversion.plan.layers})
    wanted = calibratable_layers(conversion.plan)
    is_its_network = 2 * len(names) > len(recorded.shapes)
    return is_its_network and any(recorded.rows[name] >= MIN_ROWS and layer in wanted for name, layer in names.items())


def record(conversions: Sequence[Conversion], build: Build, folder: Path, progress: Stretch) -> list[Recorded]:
    """For each of the files that load together. The statistics go into `folder`, and the drafts are let go."""
    drafting, running = progress.split(1, 2)
    stretches = drafting.split(*(one.plan.file_size(one.source) for one in conversions))
    wanted = [calibratable_layers(one.plan) for one in conversions]
    for_budget = any(one.options.budget is not None for one in conversions)
    paths, problems = _run(list(map(_draft, conversions, stretches)), build, wanted, folder, running, for_budget)
    gc.collect()
    comfy.model_management.soft_empty_cache()

    problem, statistics = " and ".join(problems), list(map(Statistics, paths))
    found = [tuple(recorded.file for recorded in statistics if _serves(recorded, one)) for one in conversions]
    return [Recorded(files, problem if files else problem or _NOTHING_USABLE) for files in found]
