"""A plan and its results, as data and as text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import printable
from ..files.record import Record
from ..formats import FORMATS, Dense, Format
from ..layer_kinds import needs_calibration
from ..planning.budget import WELL_USED
from ..planning.plan import LayerPlan, Plan
from ..planning.recordings import NEVER_RAN
from ..sizes import human_size as human_size
from ..sources.base import Source

Report = dict[str, Any]
Rows = Sequence[Mapping[str, Any]]
_LARGE = 0.002  # of the model's bytes. A tensor that is no layer gets its own line from there on
_UNUSUAL = 2.0  # times a format's typical error. Stochastic rounding alone gives 1.5


def _held(row: Mapping[str, Any]) -> Format:
    kind = FORMATS.get(row["format"])
    return kind(row.get("group_size") or 0, row.get("rotation") or 0) if kind else Dense(name=row["format"])


def format_of(row: Mapping[str, Any]) -> str:
    """The short name of a layer row's format."""
    return _held(row).label


def error_of(row: Mapping[str, Any]) -> str:
    return "" if row["error"] is None else f"{row['error']:.2%} of {'output' if row['calibrated'] else 'weight'}"


def provenance(made: Mapping[str, Any] | None) -> dict[str, str]:
    """A `Record.summary` in words. Its values come from a file, which anyone may have written."""
    if not made or not made["options"]:
        return {}
    options = ", ".join(f"{name} {value}" for name, value in made["options"].items() if value)
    runs = [
        f"{part.get('method')}, {part.get('runs')} runs, up to {part.get('rows')} rows a layer"
        for part in made["calibration"]
    ]
    stock = f"ComfyUI {made['oldest_comfyui']} or later, or any" if made["oldest_comfyui"] else "Only a"
    source = made["source"] or "a loaded model"
    facts = {
        "Source": f"{source} ({made['source_precision']}, {human_size(made['source_bytes'])})",
        "Source SHA-256": ", ".join(made["source_sha256"]),
        "Merged in": f"LoRAs or other patches, on {made['merged_patches']} tensors" if made["merged_patches"] else "",
        "Options": options,
        "Calibration": "; ".join(runs) or ("none by this pack" if made["source_precision"] in FORMATS else "none"),
        "Made with": f"comfy-w6a8 {made['pack']} on {made['device']}",
        "Loads in": f"{stock} ComfyUI with this pack",
        "Checksums": f"CRC-32 of {made['checksums']} tensors" if made["checksums"] else "",
    }
    return {name: printable(text) for name, text in facts.items() if text}


def setting(report: Mapping[str, Any]) -> dict[str, str]:
    """How the model was made and, for a loaded one, its card, its kernels and the advice."""
    if "card" not in report:
        return provenance(report.get("record"))
    card, backend = report["card"], report["backend"]
    memory = f", {human_size(card['memory'])}" if card["memory"] else ""
    native = f"; native formats: {', '.join(card['native'])}" if card["native"] else ""
    return {
        "Card": card["name"] + memory + native,
        "Backend": backend["text"] + (", a slow fallback" if backend["slow"] else ""),
        "Recommendation": report["recommendation"],
    } | provenance(report.get("record"))


def check(name: str, passed: bool, detail: str) -> dict[str, Any]:
    return {"name": name, "passed": passed, "detail": detail}


def layer_row(
    planned: LayerPlan, held: Format, before: int, size: int, made: Record, quantized: bool
) -> dict[str, Any]:
    """One layer of any report. `made` has the errors."""
    calibrated = planned.calibrated or planned.name in made.output_errors
    return {
        "layer": planned.name,
        "shape": list(planned.shape),
        "format": held.name,
        "group_size": held.group_size or None,
        "rotation": held.rotation or None,
        "quantized": quantized,
        "reason": planned.explanation,
        "bytes_before": before,
        "bytes": size,
        "calibrated": calibrated,  # its error is then that of its output, not of its weight
        "error": (made.output_errors if calibrated else made.weight_errors).get(planned.name),
    }


def _layer_rows(source: Source, plan: Plan, made: Record) -> list[dict[str, Any]]:
    parts, rows = source.by_layer(), []
    for planned in plan.layers:
        entries = [entry for name, entry in parts[planned.name].items() if name != "bias"]
        stored = source.stored.get(planned.name)
        held = planned.format or (stored.format if stored else Dense.of(parts[planned.name]["weight"].spec.dtype))
        size = planned.format.nbytes(*planned.shape) if planned.format else sum(entry.spec.nbytes for entry in entries)
        before = sum(entry.source_bytes for entry in entries)
        rows.append(layer_row(planned, held, before, size, made, planned.format is not None))
    return rows


def _other_tensors(source: Source, plan: Plan) -> list[dict[str, Any]]:
    """The large tensors that no layer row counts. They are copied."""
    layers, specs = {planned.name for planned in plan.layers}, plan.specs(source)
    least = _LARGE * sum(spec.nbytes for spec in specs.values())
    return [
        {"tensor": name, "shape": list(spec.shape), "format": Dense.of(spec.dtype).name, "bytes": spec.nbytes}
        for name, spec in specs.items()
        if spec.nbytes >= least and (name.rpartition(".")[0] not in layers or name.endswith(".bias"))
    ]


def _calibratable(rows: Rows) -> Rows:
    """The quantized layers that are calibrated, or that more runs could calibrate."""
    return [
        row
        for row in rows
        if row["calibrated"]
        or (row["quantized"] and needs_calibration(row["layer"]) and NEVER_RAN not in row["reason"])
    ]


def mean_error(rows: Rows, calibrated: bool) -> float | None:
    """Over the weights of the measured layers that are, or are not, calibrated."""
    pairs = [
        (r["error"], math.prod(r["shape"])) for r in rows if r["error"] is not None and r["calibrated"] == calibrated
    ]
    return sum(error * size for error, size in pairs) / sum(size for _, size in pairs) if pairs else None


def _checks(source: Source, plan: Plan, rows: Rows) -> list[dict[str, Any]]:
    checks, quantized = [], [row for row in rows if row["quantized"]]
    if measured := [row for row in quantized if row["error"] is not None]:
        usual = {planned.name: chosen.typical_error or 1 for planned, chosen in plan.conversions().values()}
        odd = [printable(row["layer"]) for row in measured if not row["error"] <= _UNUSUAL * usual[row["layer"]]]
        detail = f"{len(odd)} of {len(measured)} layers have over twice the usual error of their format"
        checks.append(check("layer errors", not odd, detail + (f": {', '.join(odd[:5])}" if odd else "")))
    if plan.budget is not None:
        size = plan.file_size(source)
        used = size <= plan.budget and (size >= WELL_USED * plan.budget or not quantized)
        checks.append(check("budget", used, f"{human_size(size)} of {human_size(plan.budget)} used"))
    if plan.calibrating:
        count, wanted = sum(row["calibrated"] for row in quantized), len(_calibratable(quantized))
        detail = f"{count} of the {wanted} layers that take calibration have it"
        checks.append(check("calibration", 0 < count == wanted, detail))
    return checks


def describe(source: Source, plan: Plan, errors: Mapping[str, float], made: Record | None = None) -> dict[str, Any]:
    """The report of one model. `errors` is empty for a dry run. `made` is the record of its file, if it has one."""
    measured = plan.record_of(source, errors)
    rows = _layer_rows(source, plan, measured)
    origins = Counter(source.tensors[name].origin for name in plan.conversions())
    return {
        "families": plan.families,
        "notes": [note.text for note in plan.notes],
        "record": (made or measured).summary(),
        "requantized": {origin: count for origin, count in origins.items() if origin},
        "bytes_before": sum(entry.source_bytes for entry in source.tensors.values()),
        "bytes": sum(spec.nbytes for spec in plan.specs(source).values()),
        "budget": plan.budget,
        "calibration": plan.calibrating,
        "mean_error": mean_error(rows, False),
        "mean_output_error": mean_error(rows, True),
        "checks": _checks(source, plan, rows),
        "layers": rows,
        "other_tensors": _other_tensors(source, plan),
    }


def _counted(rows: Rows) -> str:
    return ", ".join(f"{count} {label}" for label, count in Counter(map(format_of, rows)).most_common())


def summary(report: Mapping[str, Any]) -> str:
    """One line that says what happened: which layers were quantized, from what, and which were left packed."""
    layers = report["layers"]
    quantized = [row for row in layers if row["quantized"]]
    passed = [row for row in layers if not row["quantized"] and row["format"] in FORMATS]
    name = " + ".join(report["families"]) or "Model"
    if passed and not quantized:
        found = f"{len(passed)} of {len(layers)} layers quantized already ({_counted(passed)})"
        if any(row["calibrated"] for row in passed):
            found += ", calibrated,"
        return f"{name}: {found} and left as they are, {human_size(report['bytes'])}"
    parts = [f"{len(quantized)} of {len(layers)} layers quantized" + (f" ({_counted(quantized)})" if quantized else "")]
    parts += [f"{count} requantized from {origin}" for origin, count in report.get("requantized", {}).items()]
    parts += [f"{_counted(passed)} left as they are"] if passed else []
    parts.append(f"{human_size(report['bytes_before'])} to {human_size(report['bytes'])}")
    if calibrated := sum(row["calibrated"] for row in quantized):
        parts.append(f"{calibrated} of {len(_calibratable(quantized))} calibrated")
    for key, kind in (("mean_output_error", "output"), ("mean_error", "weight")):
        if report.get(key) is not None:
            parts.append(f"mean {kind} error {report[key]:.2%}")
    return f"{name}: {', '.join(parts)}"


def columns(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _why_copied(row: Mapping[str, Any]) -> str:
    if row["format"] == "uint8":
        return "no weight, but data such as a tokenizer"
    return "convolution" if len(row["shape"]) > 2 and row["tensor"].endswith(".weight") else "not a Linear's weight"


def table(report: Mapping[str, Any]) -> str:
    """One line for each layer and each other large tensor, and one for the rest: their sizes add up to the whole."""

    def line(name: str, row: Mapping[str, Any], reason: str) -> Sequence[str]:
        held = _held(row)
        return printable(name), "x".join(map(str, row["shape"])), str(held), human_size(row["bytes"]), reason

    layers, others = report["layers"], report["other_tensors"]
    rest = report["bytes"] - sum(row["bytes"] for row in (*layers, *others))
    lines = [line(row["layer"], row, row["reason"]) for row in layers]
    lines += [line(row["tensor"], row, _why_copied(row)) for row in others]
    return columns([*lines, ("all other tensors", "", "", human_size(rest), f"each under {_LARGE:.1%} of the model")])


def ranking_cells(ranking: Rows) -> list[Sequence[str]]:
    cells = [(row["format"], f"{row['bits']:.2f}", human_size(row["bytes"]), f"{row['error']:.2%}") for row in ranking]
    return [("Format", "Bits", "Model size", "Weight error"), *cells]


def ranking_table(ranking: Rows) -> str:
    if not ranking:
        return "Formats are ranked on the original model, and this one is quantized already."
    return columns(ranking_cells(ranking))
