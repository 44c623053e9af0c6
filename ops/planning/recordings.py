"""Give the layers of a plan their calibration statistics."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..calibration import hessian
from ..calibration.stats_file import CalibrationFile, Statistics, probe
from ..errors import W6A8Error
from ..sources.base import Source
from .options import Options
from .plan import Plan, Recording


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
    plan.notes += [f"{error.file} is not used, because {error.problem}." for error in refusals]
    return found


def attach_recordings(plan: Plan, source: Source, options: Options) -> None:
    found, plain = _recordings(plan, source, options), 0
    for index, planned in enumerate(plan.layers):
        if not planned.format:
            continue
        recorded, name = found.get(planned.name, (None, ""))
        rows = recorded.rows[name] if recorded else 0
        if source.tensors[f"{planned.name}.weight"].patched:
            why = "it was quantized already"  # only stochastic rounding keeps a small change to such a weight
        elif not recorded or rows < hessian.MIN_ROWS:
            why = f"too little data ({rows} of {hessian.MIN_ROWS} rows)"
        else:
            plan.layers[index] = replace(planned, recording=Recording(recorded.file, name))
            continue
        plan.layers[index] = replace(planned, why_uncalibrated=why)
        plain += 1
    if plain:
        plan.notes.append(f"{plain} layers get the plain search, for lack of calibration data. More runs add data.")
    if not plan.conversions():
        plan.notes.append("The calibration is not used: the model is quantized already. Give the original one.")
