"""The plan: for each layer, its format and the reason. It is plain data, which `planner` makes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..calibration.stats_file import CalibrationFile
from ..errors import Note
from ..files import record, safetensors_io
from ..formats import MARKER, Entry, Format, OwnFormat, Spec
from ..sources.base import Source
from ..sources.guards import guard_spec
from .stock_loaders import guarded_tensors, oldest_comfyui

_SHA256_BYTES = 72  # in a header
_SPARE_BYTES = 128  # for the budget's own digits, and the padding of the header


class Recording(NamedTuple):
    """Where the statistics of a layer's inputs are."""

    file: CalibrationFile
    layer: str  # its name in that file


class Sensitivity(NamedTuple):
    """What a layer's error was measured to cost its network's output."""

    network: str  # values compare only within one
    value: float


@dataclass(frozen=True)
class LayerPlan:
    name: str
    shape: tuple[int, ...]
    format: OwnFormat | None  # None: the layer is copied as it is
    reason: str
    recording: Recording | None = None
    why_uncalibrated: str = ""  # set only where calibration was asked for
    least_bits: int = 0  # that a budget may give it
    sensitivity: Sensitivity | None = None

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
    notes: list[Note] = field(default_factory=list)
    budget: int | None = None
    calibration_files: int = 0
    provenance: record.Record = field(default_factory=record.Record)  # what is known before any weight is read
    needs_pack: bool = False  # stock loaders would not notice that it is quantized

    @property
    def calibrating(self) -> bool:
        return bool(self.calibration_files)

    def conversions(self) -> dict[str, tuple[LayerPlan, OwnFormat]]:
        """The layers to quantize, by the name of their weight."""
        return {f"{planned.name}.weight": (planned, planned.format) for planned in self.layers if planned.format}

    def _undecoded(self, source: Source) -> dict[str, Entry]:
        """The decoded weights, by their layer, that are not quantized again, and so stay as they are stored."""
        weights = (
            (planned.name, source.tensors[f"{planned.name}.weight"]) for planned in self.layers if not planned.format
        )
        return {layer: weight for layer, weight in weights if weight.as_stored}

    def inputs(self, source: Source) -> dict[str, Entry]:
        """What is read: the weights to quantize, and the tensors to copy."""
        undecoded, entries = self._undecoded(source), dict[str, Entry]()
        for name, entry in source.tensors.items():
            layer = name.removesuffix(".weight")
            if entry.as_stored and layer in undecoded:
                entries |= {f"{layer}.{part}": stored for part, stored in entry.as_stored.items()}
            else:
                entries[name] = entry
        return entries

    def specs(self, source: Source) -> dict[str, Spec]:
        """Every tensor of the result, in the order in which they are made."""
        conversions, specs = self.conversions(), dict[str, Spec]()
        for name, entry in self.inputs(source).items():
            if name in conversions:
                planned, chosen = conversions[name]
                specs |= {f"{planned.name}.{part}": spec for part, spec in chosen.specs(*planned.shape).items()}
            else:
                specs[name] = entry.spec
        return specs

    def formats(self, source: Source) -> dict[str, Format]:
        """Of every quantized layer of the result."""
        kept = {layer: held.format for layer, held in source.stored.items() if f"{layer}.{MARKER}" in source.tensors}
        kept |= {layer: weight.was for layer, weight in self._undecoded(source).items() if weight.was}
        return kept | {planned.name: planned.format for planned in self.layers if planned.format}

    def file_specs(self, source: Source) -> dict[str, Spec]:
        """`specs` as a file holds them, with its guards."""
        specs = self.specs(source)
        return specs | {name: guard_spec(specs[name]) for name in guarded_tensors(source, self.formats(source))}

    def record_of(self, source: Source, errors: Mapping[str, float]) -> record.Record:
        """The record of the result, but for its checksums. Layers that pass through keep the errors that they had."""
        earlier, converted = source.record or record.Record(), [planned for planned, _ in self.conversions().values()]

        def measured(before: Mapping[str, float], calibrated: bool) -> dict[str, float]:
            now = [planned.name for planned in converted if planned.calibrated == calibrated and planned.name in errors]
            kept = {layer: before[layer] for layer in source.stored if layer in before}
            return kept | {layer: round(errors[layer], 6) for layer in now}

        return replace(
            self.provenance,
            weight_errors=measured(earlier.weight_errors, False),
            output_errors=measured(earlier.output_errors, True),
            pack=record.PACK_VERSION,
            oldest_comfyui="" if self.needs_pack else oldest_comfyui(self.formats(source)),
        )

    def widest_header(self, source: Source) -> dict[str, str]:
        """Metadata that takes as much room as that of the result can."""
        errors = dict.fromkeys((planned.name for planned in self.layers), record.WIDEST_ERROR)
        checksums = dict.fromkeys(self.specs(source), "0" * 8)
        return record.header(source.metadata, replace(self.record_of(source, errors), crc32=checksums))

    def file_size(self, source: Source) -> int:
        """The most that the result takes as a file."""
        hashes = len(source.files) + self.calibration_files
        # The digits of a budget must not move the size that has to meet it.
        bare = replace(self, provenance=replace(self.provenance, options=self.provenance.options | {"budget": None}))
        size = safetensors_io.file_size(self.file_specs(source), bare.widest_header(source))
        return size + _SPARE_BYTES + hashes * _SHA256_BYTES
