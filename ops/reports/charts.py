"""The charts of a report, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from ..sizes import human_size
from .report import error_of, format_of

Rows = Sequence[Mapping[str, Any]]
_WIDTH, _LEFT, _RIGHT, _TOP = 860, 56, 20, 14
_COLOURS = {
    "W6A8 group 16": "#2f7ed8", "W6A8 group 32": "#1aa39a", "W6A8 group 64": "#7a9a1b", "W4A8": "#e0662b",
    "INT8 convrot": "#9a62d0", "other tensors": "#c3c7ce",
}  # fmt: skip
_OTHER = "#8a8f98"


def _figure(caption: str, height: float, shapes: Sequence[str]) -> str:
    svg = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, height: float, label: str, title: str) -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect {box} fill="{_COLOURS.get(label, _OTHER)}"><title>{escape(title)}</title></rect>'


def _gridline(y: float, error: float) -> str:
    line = f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return line + _text(_LEFT - 6, y + 4, f"{error * 100:.3g}%", "end")


def sizes(report: Mapping[str, Any]) -> str:
    """The model before and after, the second bar split by format. It is also the legend of the other charts."""
    parts: dict[str, int] = {}
    for row in report["layers"]:
        parts[format_of(row)] = parts.get(format_of(row), 0) + row["bytes"]
    parts["other tensors"] = report["bytes"] - sum(parts.values())
    scale = (_WIDTH - _LEFT - 100) / max(report["bytes_before"], report["bytes"], 1)
    shapes, x = [_bar(_LEFT, 4, report["bytes_before"] * scale, 20, "", "before")], float(_LEFT)
    for index, (label, size) in enumerate(parts.items()):
        text, left, top = f"{label}: {human_size(size)}", _LEFT + index % 4 * 200, 68 + index // 4 * 20
        shapes += [_bar(x, 32, size * scale, 20, label, text), _bar(left, top, 10, 10, label, text)]
        shapes.append(_text(left + 15, top + 9, text))
        x += size * scale
    for y, name, size in ((18, "Before", report["bytes_before"]), (46, "After", report["bytes"])):
        shapes += [_text(0, y, name), _text(_LEFT + size * scale + 6, y, human_size(size))]
    return _figure("Size", top + 20, shapes)


def layer_errors(layers: Rows) -> str:
    measured = [row for row in layers if row["error"]]
    if not measured:
        return ""
    most, height, step = max(row["error"] for row in measured), 160, (_WIDTH - _LEFT - _RIGHT) / len(measured)
    shapes = [_gridline(_TOP + height * (1 - share), most * share) for share in (0, 0.5, 1)]
    for index, row in enumerate(measured):
        size, label = height * row["error"] / most, format_of(row)
        title = f"{row['layer']}: {label}, {error_of(row)}"
        shapes.append(_bar(_LEFT + index * step, _TOP + height - size, step * 0.85, size, label, title))
    return _figure("Error of each quantized layer", _TOP + height + 10, shapes)


def error_against_size(ranking: Rows) -> str:
    points = [row for row in ranking if row["error"] > 0]
    if not points:
        return ""
    height, errors, widths = 460, [row["error"] for row in points], [row["bytes"] for row in points]
    low, high = min(errors) / 1.3, max(errors) * 1.3

    def place(error: float) -> float:
        return _TOP + height * math.log(high / error) / math.log(high / low)

    def across(size: int) -> float:
        return _LEFT + 70 + (_WIDTH - _LEFT - 200) * (size - min(widths)) / max(max(widths) - min(widths), 1)

    shapes = [_gridline(place(e), e) for e in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2) if low < e < high]
    shapes += [
        _text(across(size), _TOP + height + 16, human_size(size), "middle") for size in (min(widths), max(widths))
    ]
    places = [(across(row["bytes"]), place(row["error"])) for row in points]
    for index, (row, (x, y)) in enumerate(zip(points, places, strict=True)):
        title = escape(f"{row['format']}: {human_size(row['bytes'])}, {row['error']:.2%}")
        colour = _COLOURS.get(row["format"], _OTHER)
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"><title>{title}</title></circle>')
        in_the_way = (0 < (u - x or other - index) < 110 and abs(y - v) < 14 for other, (u, v) in enumerate(places))
        side = -1 if any(in_the_way) else 1
        shapes.append(_text(x + 9 * side, y + 4, row["format"], "start" if side > 0 else "end"))
    return _figure("Weight error against size; lower and further left is better", _TOP + height + 24, shapes)
