"""The plan: for each layer, its format and the reason. It is plain data, which `planner` makes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..calibration.stats_file import CalibrationFile
from ..convert import safetensors_io
from ..formats import Format, Spec
from ..sources.base import Source

_STAMP_BYTES = 256  # room in a budget for what the writer adds to the header


class Recording(NamedTuple):
    """Where the statistics of a layer's inputs are."""

    file: CalibrationFile
    layer: str  # its name in that file


@dataclass(frozen=True)
class LayerPlan:
    name: str
    shape: tuple[int, ...]
    format: Format | None  # None: the layer is copied as it is
    reason: str
    recording: Recording | None = None
    why_uncalibrated: str = ""  # set only where calibration was asked for

    @property
    def calibrated(self) -> bool:
        return self.recording is not None

    @property
    def explanation(self) -> str:
        return f"{self.reason}; plain search, {self.why_uncalibrated}" if self.why_uncalibrated else self.reason


@dataclass
class Plan:
    layers: list[LayerPlan]
    families: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    budget: int | None = None
    calibrating: bool = False

    def conversions(self) -> dict[str, tuple[LayerPlan, Format]]:
        """The layers to quantize, by the name of their weight."""
        return {f"{planned.name}.weight": (planned, planned.format) for planned in self.layers if planned.format}

    def specs(self, source: Source) -> dict[str, Spec]:
        """Every tensor of the result."""
        specs = {name: entry.spec for name, entry in source.tensors.items()}
        for planned, chosen in self.conversions().values():
            specs |= {f"{planned.name}.{name}": spec for name, spec in chosen.specs(*planned.shape).items()}
        return specs

    def file_size(self, source: Source) -> int:
        """The most that the result takes as a file."""
        return safetensors_io.file_size(self.specs(source), source.metadata) + _STAMP_BYTES
