"""A plan and its results, as data and as text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .formats import Format
from .plan import Plan
from .sources.base import Source


def human_size(nbytes: float) -> str:
    unit, size = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if nbytes >= s), ("kB", 1e3))
    return f"{nbytes / size:.2f} {unit}"


def _layer_rows(source: Source, plan: Plan, errors: Mapping[str, float]) -> list[dict[str, Any]]:
    parts = source.by_layer()
    rows = []
    for fate in plan.fates:
        before = sum(entry.spec.nbytes for name, entry in parts[fate.layer].items() if name != "bias")
        stored = source.stored.get(fate.layer)
        dtype = str(parts[fate.layer]["weight"].spec.dtype).removeprefix("torch.")
        held = fate.format or (stored.format if stored else Format(dtype))
        rows.append(
            {
                "layer": fate.layer,
                "shape": list(fate.shape),
                "format": held.name,
                "group_size": held.group_size or None,
                "rotation": held.rotation or None,
                "quantized": fate.format is not None,
                "reason": fate.reason,
                "bytes_before": before,
                "bytes": fate.format.nbytes(*fate.shape) if fate.format else before,
                "error": errors.get(fate.layer),
            }
        )
    return rows


def describe(source: Source, plan: Plan, errors: Mapping[str, float]) -> dict[str, Any]:
    """The report of one model. `errors` is empty for a dry run."""
    sizes = {fate.layer: math.prod(fate.shape) for fate in plan.fates if fate.layer in errors}
    return {
        "families": plan.families,
        "notes": plan.notes,
        "bytes_before": sum(entry.spec.nbytes for entry in source.tensors.values()),
        "bytes": sum(spec.nbytes for spec in plan.specs(source).values()),
        "mean_error": sum(errors[layer] * size for layer, size in sizes.items()) / sum(sizes.values())
        if sizes
        else None,
        "layers": _layer_rows(source, plan, errors),
    }


def summary(report: Mapping[str, Any]) -> str:
    layers = report["layers"]
    error = "" if report["mean_error"] is None else f", mean weight error {report['mean_error']:.2%}"
    return (
        f"{' + '.join(report['families']) or 'Model'}: {sum(row['quantized'] for row in layers)} of {len(layers)} "
        f"layers quantized, {human_size(report['bytes_before'])} to {human_size(report['bytes'])}{error}"
    )


def table(report: Mapping[str, Any]) -> str:
    """One line a layer: its name, shape, format and reason."""
    cells = [
        (
            row["layer"] if row["layer"].isprintable() else ascii(row["layer"]),
            "x".join(map(str, row["shape"])),
            str(Format(row["format"], row["group_size"] or 0, row["rotation"] or 0)),
            row["reason"],
        )
        for row in report["layers"]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
