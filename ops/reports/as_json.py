"""Reports as plain data, for a JSON file and for the web panel. Their keys are released: a field's name is its key."""

from __future__ import annotations

from collections import Counter
from dataclasses import is_dataclass
from typing import Any

from ..errors import Note
from ..files.record import Record
from .comparison import Comparison
from .report import LayerRow, Report, Rows, mean_error, summary
from .results import Converted, Failed, Inspected, Verified

_ABSENT_IF_NONE = ("ranking", "fit", "fusion", "attention", "pictures")


def _fields(value: object, *without: str) -> dict[str, Any]:
    absent = {*without, *(name for name in _ABSENT_IF_NONE if getattr(value, name, None) is None)}
    return {name: held for name, held in vars(value).items() if name not in absent}


def _by_format(rows: Rows) -> list[dict[str, Any]]:
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row.format.label] += row.bytes
    counts = Counter(row.format.label for row in rows)
    return [{"format": label, "layers": counts[label], "bytes": size} for label, size in sizes.most_common()]


def _report(report: Report, *without: str) -> dict[str, Any]:
    errors = {"mean_error": mean_error(report.layers, False), "mean_output_error": mean_error(report.layers, True)}
    return errors | _fields(report, *without)


def _keys(value: object) -> dict[str, Any]:
    match value:
        case Record():  # the rows of the layers have its errors
            return _fields(value, "weight_errors", "output_errors", "crc32") | {"checksums": len(value.crc32)}
        case LayerRow(format=held):
            named = {"format": held.name, "group_size": held.group_size or None, "rotation": held.rotation or None}
            if value.backend:
                return _fields(value) | named | {"label": held.label}
            return _fields(value, "backend", "calls", "seconds") | named
        case Failed():
            return _fields(value) | {"status": "failed"}
        case Verified():
            return _fields(value, "formats") | {"status": "verified", "verdict": str(value)}
        case Converted():
            return _fields(value, "report") | _report(value.report)
        case Inspected(report=report):
            head = {"kind": "inspect", "status": value.status, "summary": summary(report)}
            rest = _report(report, "requantized", "budget", "calibration", "other_tensors")
            return head | _fields(value, "report") | {"formats": _by_format(report.layers)} | rest
        case Comparison():
            return {
                "kind": "compare",
                "summary": value.summary,
                "verdict": value.verdict,
                "broken": value.broken,
            } | _fields(value)
    return _fields(value)


def plain(value: object) -> Any:
    if isinstance(value, Note):
        return value.text
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if is_dataclass(value):
        value = _keys(value)
    return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value
