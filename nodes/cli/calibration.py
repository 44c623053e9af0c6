"""`--calibrate`: run a source in the ComfyUI around the pack, and plan its sizes again with what its layers saw."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...ops.calibration.stats_file import CalibrationFile
from ...ops.convert import batch
from ...ops.convert.pipeline import Conversion
from ...ops.errors import W6A8Error
from ...ops.planning.calibratable import calibratable_layers
from . import doctor
from .terminal import progress


def _planned_again(
    earlier: batch.Prepared, shared: batch.SharedSource, files: tuple[CalibrationFile, ...]
) -> batch.Prepared:
    job = earlier.job._replace(options=replace(earlier.job.options, calibration=files))
    return replace(batch.prepare(job, shared), earlier=earlier.earlier)


@contextlib.contextmanager
def calibrated(jobs: Sequence[batch.Prepared], note: Callable[[str], None]) -> Iterator[Sequence[batch.Prepared]]:
    """`jobs` are the sizes of one source. They can be written while this lasts. `note` says each line once."""
    asked = [one for one in jobs if one.job.options.calibrate]
    gaining = [one for one in asked if calibratable_layers(one.plan) and not one.job.options.calibration]
    if not gaining:
        if asked:
            why = "--calibration takes its place" if asked[0].plan.calibrating else "no Linear layer is to be quantized"
            note(f"--calibrate has nothing to do: {why}.")
        yield jobs
        return

    first = max(gaining, key=lambda one: one.job.options.budget is not None)  # a budget needs more to be measured
    if failure := doctor.import_comfyui(first.job.options.work_device()):
        remedy = "Put the pack into ComfyUI/custom_nodes and use ComfyUI's Python, or leave --calibrate out"
        raise W6A8Error(f"--calibrate runs the model in ComfyUI, but {failure}", remedy, file=first.job.source)
    from_file = importlib.import_module("..calibration.from_file", __package__)
    with contextlib.ExitStack() as stack:
        with progress(f"Calibrating {first.job.source.name}") as show:
            conversion = Conversion(first.source, first.plan, first.job.options)
            files, problem = stack.enter_context(from_file.recorded(conversion, show))
        if problem:
            note(f"{'A part of it' if files else 'It'} is not calibrated, because {problem}.")
        shared = batch.SharedSource(first.job.source)
        planned = [_planned_again(one, shared, files) if files and one in gaining else one for one in jobs]
        for prepared in planned:
            for remark in prepared.plan.notes:
                note(remark.text)
        yield planned
