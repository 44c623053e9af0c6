"""Give the layers of a plan their calibration statistics."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..calibration.coverage import coverage
from ..calibration.stats_file import CalibrationFile, Statistics, probe
from ..errors import Note, W6A8Error, counted
from ..layer_kinds import is_bank, is_vocabulary, needs_calibration
from ..quantize import hessian
from ..sources.base import Source
from .options import Options
from .plan import Plan, Recording, Sensitivity

NEVER_RAN = "as it never ran while recording"


class Hessians:
    """Reads the statistics that a plan names. Each file is opened once, and must be as it was when planned."""

    def __init__(self) -> None:
        self._open: dict[CalibrationFile, Statistics] = {}

    def read(self, recording: Recording, device: torch.device) -> Tensor:
        file = recording.file
        if file not in self._open:
            file.require_current()
            self._open[file] = Statistics(Path(file.path))
        return self._open[file].hessian(recording.layer, device)


def _recordings(plan: Plan, source: Source, options: Options) -> dict[str, tuple[Statistics, str]]:
    """For each recorded layer, the file and its name there. At least one file must be of this model."""

    def probe_of(layer: str) -> Tensor | None:
        return None if layer in source.stored else probe(source.tensors[f"{layer}.weight"].read())

    found: dict[str, tuple[Statistics, str]] = {}
    refusals = []
    for recorded in [Statistics(Path(file.path)) for file in options.calibration]:
        try:
            names = recorded.match({planned.name: planned.shape for planned in plan.layers}, probe_of)
        except W6A8Error as error:
            refusals.append(error)
            continue
        about = {"method": "GPTQ", "runs": recorded.runs, "rows": max(recorded.rows.values(), default=0)}
        plan.provenance.calibration.append(about)
        found |= {layer: (recorded, name) for layer, name in names.items()}
    if not found:
        raise W6A8Error(f"it does not fit {refusals[0].file}: {refusals[0].problem}", refusals[0].remedy).at(
            source.name
        )
    plan.notes += [Note(f"{error.file} is not used, because {error.problem}.") for error in refusals]
    return found


def _too_little(recorded: Statistics) -> W6A8Error:
    progress = coverage(recorded.shapes, recorded.rows, recorded.runs)
    more = counted(progress.more_runs, "more run")
    remedy = f"Record about {more} with other prompts, or quantize without this calibration"
    if not progress.more_runs:
        remedy = "Check the keep pattern, or quantize without this calibration"
    problem = f"no layer would be calibrated: none to be quantized has the {hessian.MIN_ROWS} input rows that it needs"
    return W6A8Error(problem, remedy, file=recorded.path)


def attach_recordings(plan: Plan, source: Source, options: Options) -> None:
    found, short = _recordings(plan, source, options), 0
    for index, planned in enumerate(plan.layers):
        if not planned.format or is_vocabulary(planned.name) or is_bank(planned.name):
            continue
        recorded, name = found.get(planned.name, (None, ""))
        rows = recorded.rows[name] if recorded else 0
        if recorded and name in recorded.sensitivities:
            planned = replace(planned, sensitivity=Sensitivity(recorded.file.path, recorded.sensitivities[name]))
        if source.tensors[f"{planned.name}.weight"].patched:
            why = "it was quantized already"  # only stochastic rounding keeps a small change to such a weight
        elif recorded and rows >= hessian.MIN_ROWS:
            plan.layers[index] = replace(planned, recording=Recording(recorded.file, name))
            continue
        elif not needs_calibration(planned.name):
            why = "as a modulation layer sees one row a step"
        elif not rows:
            why = NEVER_RAN
        else:
            why = f"too little data ({rows} of {hessian.MIN_ROWS} rows)"
            short += 1
        plan.layers[index] = replace(planned, why_uncalibrated=why)
    starved = short or any(planned.why_uncalibrated == NEVER_RAN for planned in plan.layers)
    if starved and not any(planned.calibrated for planned in plan.layers):
        raise _too_little(next(iter(found.values()))[0])
    if short:
        lack = f"There is too little calibration data for {counted(short, 'layer')}"
        plan.notes.append(Note(f"{lack}, so the plain search is used there. More runs add data."))
    if not plan.conversions():
        plan.notes.append(Note("The calibration is not used: the model is quantized already. Give the original one."))
