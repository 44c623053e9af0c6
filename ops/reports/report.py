"""A plan and its results, as data and as text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import printable
from ..formats import INT8, W4A8, W6A8, Format
from ..planning.budget import TYPICAL_ERROR, WELL_USED
from ..planning.plan import Plan
from ..sizes import human_size as human_size
from ..sources.base import Source

Rows = Sequence[Mapping[str, Any]]
_UNUSUAL = 2.0  # times a format's typical error. Stochastic rounding alone gives 1.5


def format_of(row: Mapping[str, Any]) -> str:
    """The short name of a layer row's format."""
    if row["format"] == W6A8:
        return f"W6A8 group {row['group_size']}"
    return {W4A8: "W4A8", INT8: "INT8 convrot" if row["rotation"] else "INT8"}.get(row["format"], row["format"])


def error_of(row: Mapping[str, Any]) -> str:
    return "" if row["error"] is None else f"{row['error']:.2%} of {'output' if row['calibrated'] else 'weight'}"


def setting(report: Mapping[str, Any]) -> dict[str, str]:
    """What only the report of a loaded model has: its card, its kernels and the advice."""
    if "card" not in report:
        return {}
    card, backend = report["card"], report["backend"]
    memory = f", {human_size(card['memory'])}" if card["memory"] else ""
    native = f"; native formats: {', '.join(card['native'])}" if card["native"] else ""
    return {
        "Card": card["name"] + memory + native,
        "Backend": backend["text"] + (", a slow fallback" if backend["slow"] else ""),
        "Recommendation": report["recommendation"],
    }


def check(name: str, passed: bool, detail: str) -> dict[str, Any]:
    return {"name": name, "passed": passed, "detail": detail}


def _layer_rows(source: Source, plan: Plan, errors: Mapping[str, float]) -> list[dict[str, Any]]:
    parts = source.by_layer()
    rows = []
    for planned in plan.layers:
        before = sum(entry.spec.nbytes for name, entry in parts[planned.name].items() if name != "bias")
        stored = source.stored.get(planned.name)
        dtype = str(parts[planned.name]["weight"].spec.dtype).removeprefix("torch.")
        held = planned.format or (stored.format if stored else Format(dtype))
        rows.append(
            {
                "layer": planned.name,
                "shape": list(planned.shape),
                "format": held.name,
                "group_size": held.group_size or None,
                "rotation": held.rotation or None,
                "quantized": planned.format is not None,
                "reason": planned.explanation,
                "bytes_before": before,
                "bytes": planned.format.nbytes(*planned.shape) if planned.format else before,
                "calibrated": planned.calibrated,  # its error is then that of its output, not of its weight
                "error": errors.get(planned.name),
            }
        )
    return rows


def mean_error(rows: Rows, calibrated: bool) -> float | None:
    """Over the weights of the measured layers that are, or are not, calibrated."""
    pairs = [
        (r["error"], math.prod(r["shape"])) for r in rows if r["error"] is not None and r["calibrated"] == calibrated
    ]
    return sum(error * size for error, size in pairs) / sum(size for _, size in pairs) if pairs else None


def _checks(source: Source, plan: Plan, rows: Rows) -> list[dict[str, Any]]:
    checks, quantized = [], [row for row in rows if row["quantized"]]
    if measured := [row for row in quantized if row["error"] is not None]:
        usual = {row["layer"]: TYPICAL_ERROR.get((row["format"], row["group_size"] or 0), 1) for row in measured}
        odd = [printable(row["layer"]) for row in measured if not row["error"] <= _UNUSUAL * usual[row["layer"]]]
        detail = f"{len(odd)} of {len(measured)} layers have over twice the usual error of their format"
        checks.append(check("layer errors", not odd, detail + (f": {', '.join(odd[:5])}" if odd else "")))
    if plan.budget is not None:
        size = plan.file_size(source)
        used = size <= plan.budget and (size >= WELL_USED * plan.budget or not quantized)
        checks.append(check("budget", used, f"{human_size(size)} of {human_size(plan.budget)} used"))
    if plan.calibrating:
        count = sum(row["calibrated"] for row in quantized)
        detail = f"{count} of {len(quantized)} quantized layers are calibrated; the others get the plain search"
        checks.append(check("calibration", 0 < count == len(quantized), detail))
    return checks


def describe(source: Source, plan: Plan, errors: Mapping[str, float]) -> dict[str, Any]:
    """The report of one model. `errors` is empty for a dry run."""
    rows = _layer_rows(source, plan, errors)
    return {
        "families": plan.families,
        "notes": plan.notes,
        "bytes_before": sum(entry.spec.nbytes for entry in source.tensors.values()),
        "bytes": sum(spec.nbytes for spec in plan.specs(source).values()),
        "budget": plan.budget,
        "calibration": plan.calibrating,
        "mean_error": mean_error(rows, False),
        "mean_output_error": mean_error(rows, True),
        "checks": _checks(source, plan, rows),
        "layers": rows,
    }


def summary(report: Mapping[str, Any]) -> str:
    layers = report["layers"]
    quantized = [row for row in layers if row["quantized"]]
    name = " + ".join(report["families"]) or "Model"
    if not quantized and (found := sum(row["format"] in (W6A8, W4A8, INT8) for row in layers)):
        return f"{name}: {found} of {len(layers)} layers quantized already, {human_size(report['bytes'])}"
    counts = f"{len(quantized)} of {len(layers)} layers quantized"
    if report.get("budget") and quantized:
        counts += f" ({', '.join(f'{n} {label}' for label, n in Counter(map(format_of, quantized)).most_common())})"
    parts = [counts, f"{human_size(report['bytes_before'])} to {human_size(report['bytes'])}"]
    if report.get("calibration"):
        parts.append(f"{sum(row['calibrated'] for row in quantized)} of {len(quantized)} calibrated")
    for key, kind in (("mean_output_error", "output"), ("mean_error", "weight")):
        if report.get(key) is not None:
            parts.append(f"mean {kind} error {report[key]:.2%}")
    return f"{name}: {', '.join(parts)}"


def columns(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def table(report: Mapping[str, Any]) -> str:
    """One line a layer: its name, shape, format and reason."""
    return columns(
        [
            (
                printable(row["layer"]),
                "x".join(map(str, row["shape"])),
                str(Format(row["format"], row["group_size"] or 0, row["rotation"] or 0)),
                row["reason"],
            )
            for row in report["layers"]
        ]
    )


def ranking_cells(ranking: Rows) -> list[Sequence[str]]:
    cells = [(row["format"], f"{row['bits']:.2f}", human_size(row["bytes"]), f"{row['error']:.2%}") for row in ranking]
    return [("Format", "Bits", "Model size", "Weight error"), *cells]


def ranking_table(ranking: Rows) -> str:
    if not ranking:
        return "Formats are ranked on the original model, and this one is quantized already."
    return columns(ranking_cells(ranking))
