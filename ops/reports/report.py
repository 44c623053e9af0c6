"""A plan and its results, as data and as text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...kernels.log import printable
from ..errors import Note, counted
from ..files.record import Record
from ..formats import FORMATS, Dense, Format
from ..layer_kinds import needs_calibration
from ..planning.budget import WELL_USED
from ..planning.plan import LayerPlan, Plan
from ..planning.recordings import NEVER_RAN
from ..sizes import human_size
from ..sources.base import Source, group_by_layer

_LARGE = 0.002  # of the model's bytes. A tensor that is no layer gets its own line from there on
_UNUSUAL = 2.0  # times a format's typical error. Stochastic rounding alone gives 1.5


@dataclass(frozen=True)
class LayerRow:
    layer: str
    shape: tuple[int, ...]
    format: Format
    quantized: bool
    reason: str
    bytes_before: int
    bytes: int
    calibrated: bool  # its error is then that of its output, not of its weight
    error: float | None
    # Of a loaded layer. One that is not on the pack's kernels has no `calls`.
    backend: str = ""
    calls: dict[str, int] | None = None
    seconds: float | None = None

    @property
    def error_text(self) -> str:
        return "" if self.error is None else f"{self.error:.2%} of {'output' if self.calibrated else 'weight'}"


@dataclass(frozen=True)
class TensorRow:
    tensor: str
    shape: tuple[int, ...]
    format: str
    bytes: int


@dataclass(frozen=True)
class RankingRow:
    format: str
    bits: float
    bytes: int
    error: float


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    """Of one model. It is made to be shown: nothing decides by it."""

    families: list[str]
    notes: list[Note]
    record: Record | None
    bytes_before: int
    bytes: int
    checks: list[Check]
    layers: list[LayerRow]
    ranking: list[RankingRow] | None = None
    # Of a conversion.
    requantized: dict[str, int] = field(default_factory=dict)  # layers, by the format that they had
    budget: int | None = None
    calibration: bool = False
    other_tensors: list[TensorRow] = field(default_factory=list)


Rows = Sequence[LayerRow]


def layer_row(planned: LayerPlan, held: Format, before: int, size: int, made: Record, quantized: bool) -> LayerRow:
    """`made` has the errors."""
    calibrated = planned.calibrated or planned.name in made.output_errors
    error = (made.output_errors if calibrated else made.weight_errors).get(planned.name)
    return LayerRow(planned.name, planned.shape, held, quantized, planned.explanation, before, size, calibrated, error)


def _layer_rows(source: Source, plan: Plan, made: Record) -> list[LayerRow]:
    formats, specs, before = plan.formats(source), group_by_layer(plan.specs(source).items()), source.layer_bytes()
    rows = []
    for planned in plan.layers:
        parts = specs[planned.name]
        held = formats.get(planned.name) or Dense.of(parts["weight"].dtype)
        size = sum(spec.nbytes for part, spec in parts.items() if part != "bias")
        rows.append(layer_row(planned, held, before[planned.name], size, made, planned.format is not None))
    return rows


def _other_tensors(source: Source, plan: Plan) -> list[TensorRow]:
    """The large tensors that no layer row counts. They are copied."""
    layers, specs = {planned.name for planned in plan.layers}, plan.specs(source)
    least = _LARGE * sum(spec.nbytes for spec in specs.values())
    return [
        TensorRow(name, spec.shape, Dense.of(spec.dtype).name, spec.nbytes)
        for name, spec in specs.items()
        if spec.nbytes >= least and (name.rpartition(".")[0] not in layers or name.endswith(".bias"))
    ]


def _calibratable(quantized: Rows) -> int:
    """How many are calibrated, or could be by more runs."""
    return sum(row.calibrated or (needs_calibration(row.layer) and NEVER_RAN not in row.reason) for row in quantized)


def mean_error(rows: Rows, calibrated: bool) -> float | None:
    """Over the weights of the measured layers that are, or are not, calibrated."""
    pairs = [
        (row.error, math.prod(row.shape)) for row in rows if row.error is not None and row.calibrated == calibrated
    ]
    return sum(error * size for error, size in pairs) / sum(size for _, size in pairs) if pairs else None


def _share(count: int, layers: int) -> str:
    return f"{count:,} of {counted(layers, 'layer')}"


def _checks(source: Source, plan: Plan, rows: Rows) -> list[Check]:
    checks, quantized = [], [row for row in rows if row.quantized]
    if errors := {row.layer: row.error for row in quantized if row.error is not None}:
        usual = {planned.name: chosen.typical_error or 1 for planned, chosen in plan.conversions().values()}
        odd = [printable(layer) for layer, error in errors.items() if not error <= _UNUSUAL * usual[layer]]
        detail = f"the error is over twice the usual one of the format in {_share(len(odd), len(errors))}"
        checks.append(Check("layer errors", not odd, detail + (f": {', '.join(odd[:5])}" if odd else "")))
    if plan.budget is not None:
        size = plan.file_size(source)
        used = size <= plan.budget and (size >= WELL_USED * plan.budget or not quantized)
        checks.append(Check("budget", used, f"{human_size(size)} of {human_size(plan.budget)} used"))
    if plan.calibrating:
        count, wanted = sum(row.calibrated for row in quantized), _calibratable(quantized)
        detail = f"{_share(count, wanted)} calibrated, counting only those that can be"
        checks.append(Check("calibration", 0 < count == wanted, detail))
    return checks


def describe(source: Source, plan: Plan, errors: Mapping[str, float]) -> Report:
    """Of a conversion in memory."""
    return describe_file(source, plan, plan.record_of(source, errors))


def describe_file(source: Source, plan: Plan, made: Record) -> Report:
    """`made` has the errors, or none for a dry run."""
    rows = _layer_rows(source, plan, made)
    return Report(
        families=plan.families,
        notes=plan.notes,
        record=made,
        bytes_before=sum(entry.source_bytes for entry in source.tensors.values()),
        bytes=sum(spec.nbytes for spec in plan.specs(source).values()),
        checks=_checks(source, plan, rows),
        layers=rows,
        requantized=Counter(filter(None, (source.tensors[name].origin for name in plan.conversions()))),
        budget=plan.budget,
        calibration=plan.calibrating,
        other_tensors=_other_tensors(source, plan),
    )


def loads_in(made: Record) -> str:
    stock = f"ComfyUI {made.oldest_comfyui} or later, or any" if made.oldest_comfyui else "Only a"
    return f"{stock} ComfyUI with the comfy-w6a8 pack"


def _about_calibration(part: Mapping[str, object]) -> str:
    runs, rows = part.get("runs"), part.get("rows")
    if not (isinstance(runs, int) and isinstance(rows, int)):
        return str(part.get("method"))
    return f"{part.get('method')}, {counted(runs, 'run')}, up to {counted(rows, 'row')} a layer"


def provenance(made: Record | None) -> dict[str, str]:
    """A record in words. Its values come from a file, which anyone may have written."""
    if not made or not made.options:
        return {}
    runs = map(_about_calibration, made.calibration)
    patched = counted(made.merged_patches, "tensor")
    facts = {
        "Source": f"{made.source or 'a loaded model'} ({made.source_precision}, {human_size(made.source_bytes)})",
        "Source SHA-256": ", ".join(made.source_sha256),
        "Merged in": f"LoRAs or other patches, on {patched}" if made.merged_patches else "",
        "Options": ", ".join(f"{name} {value}" for name, value in made.options.items() if value),
        "Calibration": "; ".join(runs) or ("none by this pack" if made.source_precision in FORMATS else "none"),
        "Made with": f"comfy-w6a8 {made.pack} on {made.device}",
        "Loads in": loads_in(made),
        "Checksums": f"CRC-32 of {counted(len(made.crc32), 'tensor')}" if made.crc32 else "",
    }
    return {name: printable(text) for name, text in facts.items() if text}


def provenance_lines(made: Record | None) -> list[str]:
    return [f"{name}: {text}" for name, text in provenance(made).items()]


def _counted(rows: Rows) -> str:
    return ", ".join(f"{count} {label}" for label, count in Counter(row.format.label for row in rows).most_common())


def summary(report: Report) -> str:
    """One line that says what happened: which layers were quantized, from what, and which were left packed."""
    layers, name = report.layers, " + ".join(report.families) or "Model"
    quantized = [row for row in layers if row.quantized]
    passed = [row for row in layers if not row.quantized and row.format.name in FORMATS]
    if passed and not quantized:
        found = f"{_share(len(passed), len(layers))} quantized already ({_counted(passed)})"
        if any(row.calibrated for row in passed):
            found += ", calibrated,"
        return f"{name}: {found} and left as they are, {human_size(report.bytes)} as a file"
    parts = [f"{_share(len(quantized), len(layers))} quantized" + (f" ({_counted(quantized)})" if quantized else "")]
    parts += [f"{count} requantized from {origin}" for origin, count in report.requantized.items()]
    parts += [f"{_counted(passed)} left as they are"] if passed else []
    parts.append(f"{human_size(report.bytes_before)} to {human_size(report.bytes)} as a file")
    if calibrated := sum(row.calibrated for row in quantized):
        parts.append(f"{calibrated} of {_calibratable(quantized)} calibrated")
    for kind in ("output", "weight"):
        if (error := mean_error(layers, calibrated=kind == "output")) is not None:
            parts.append(f"mean {kind} error {error:.2%}")
    return f"{name}: {', '.join(parts)}"


def columns(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _why_copied(row: TensorRow) -> str:
    if row.format == "uint8":
        return "no weight, but data such as a tokenizer"
    return "convolution" if len(row.shape) > 2 and row.tensor.endswith(".weight") else "not a Linear's weight"


def table(report: Report) -> str:
    """One line for each layer and each other large tensor, and one for the rest: their sizes add up to the whole."""
    rows = [(r.layer, r.shape, str(replace(r.format, weight_only=False)), r.bytes, r.reason) for r in report.layers]
    rows += [(r.tensor, r.shape, r.format, r.bytes, _why_copied(r)) for r in report.other_tensors]
    rest = report.bytes - sum(size for *_, size, _ in rows)
    rows.append(("all other tensors", (), "", rest, f"each under {_LARGE:.1%} of the model"))
    return columns(
        [
            (printable(name), "x".join(map(str, shape)), held, human_size(size), why)
            for name, shape, held, size, why in rows
        ]
    )


def ranking_cells(ranking: Sequence[RankingRow]) -> list[Sequence[str]]:
    cells = [(row.format, f"{row.bits:.2f}", human_size(row.bytes), f"{row.error:.2%}") for row in ranking]
    return [("Format", "Bits", "File size", "Weight error"), *cells]


def ranking_table(ranking: Sequence[RankingRow]) -> str:
    if not ranking:
        return "Formats are ranked on the original model, and this one is quantized already."
    return columns(ranking_cells(ranking))
