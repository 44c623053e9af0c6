"""The charts of a report, as inline SVG. web/inspect_view.js groups the layers on the node in the same way."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from html import escape
from typing import Any, NamedTuple

from ..errors import counted
from ..sizes import human_size
from .report import LayerRow, RankingRow, Report, Rows

_WIDTH, _LEFT, _RIGHT, _TOP = 860, 56, 20, 14
_COLOURS = {
    "W6A8 group 16": "#2f7ed8", "W6A8 group 32": "#1aa39a", "W6A8 group 64": "#7a9a1b", "W4A8": "#e0662b",
    "W5A8 group 16": "#d9a520", "W5A8 group 32": "#b5835a", "W5A8 group 64": "#d46a9f", "W3A8 group 16": "#b03a3a",
    "INT8 convrot": "#9a62d0", "other tensors": "#c3c7ce",
}  # fmt: skip
_OWN, _OTHER = "#2f7ed8", "#8a8f98"
_LABEL_WIDTH, _LABEL_LENGTH, _ROW = 380, 56, 20
_MOST_ROWS = 10
_STANDS_OUT = 1.25  # times the median error of the layers in the same format


class Bar(NamedTuple):
    label: str
    value: float
    text: str
    coloured: bool = True


def _figure(caption: str, height: float, shapes: Sequence[str]) -> str:
    svg = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{caption}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, height: float, colour: str, title: str) -> str:
    box = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect {box} fill="{colour}"><title>{escape(title)}</title></rect>'


def _gridline(y: float, error: float) -> str:
    line = f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>'
    return line + _text(_LEFT - 6, y + 4, f"{error * 100:.3g}%", "end")


def bars(caption: str, rows: Sequence[Bar]) -> str:
    """Bars from zero, on one scale."""
    scale, shapes = (_WIDTH - _LABEL_WIDTH - 150) / (max(row.value for row in rows) or 1), []
    for index, row in enumerate(rows):
        y, width = 4 + index * _ROW, row.value * scale
        label = row.label if len(row.label) <= _LABEL_LENGTH else f"{row.label[:20]}…{row.label[21 - _LABEL_LENGTH :]}"
        shapes += [
            _text(_LABEL_WIDTH - 8, y + 11, label, "end"),
            _bar(_LABEL_WIDTH, y, width, 14, _OWN if row.coloured else _OTHER, row.label),
            _text(_LABEL_WIDTH + width + 6, y + 11, row.text),
        ]
    return _figure(caption, 4 + len(rows) * _ROW, shapes)


def _shares(caption: str, layers: Rows, key: str, unit: Callable[[Any], str], outside: Bar) -> str:
    """The sum of `key` over the same layer of every block, such as blocks.*.ffn.0. `outside` is in no layer."""
    groups = defaultdict(list)
    for row in layers:
        groups[re.sub(r"\.\d+\.", ".*.", row.layer, count=1)].append(row)
    rows = [
        Bar(name, sum(getattr(row, key) or 0 for row in members), "", any(map(_is_packed, members)))
        for name, members in groups.items()
    ]
    rows.sort(key=lambda row: -row.value)
    rest = rows[_MOST_ROWS:]
    rows[_MOST_ROWS:] = [
        Bar("other layers", sum(row.value for row in rest), "", any(row.coloured for row in rest)),
        outside._replace(coloured=False),
    ]
    whole = sum(row.value for row in rows)
    shown = [row._replace(text=f"{unit(row.value)}, {row.value / whole:.0%}") for row in rows if row.value > 0]
    return bars(caption, shown) if shown else ""


def _is_packed(row: LayerRow) -> bool:
    return bool(row.quantized or row.format.rotation)  # the second: it was quantized in the source already


def sizes(report: Report, attention_seconds: float | None = None) -> str:
    """The size before and after, where the bytes are and, where layers were timed, where the time goes."""
    layers = report.layers
    outside = Bar("other tensors", report.bytes - sum(row.bytes for row in layers), "")
    timed = any(row.seconds for row in layers)
    attention = Bar("attention", (timed and attention_seconds) or 0, "")
    return (
        _before_and_after(report)
        + _shares("Where the bytes are; grey is not quantized", layers, "bytes", human_size, outside)
        + _shares("Where the time goes", layers, "seconds", lambda seconds: f"{1e3 * seconds:,.1f} ms", attention)
    )


def _before_and_after(report: Report) -> str:
    """The second bar is split by format."""
    parts: dict[str, int] = {}
    for row in report.layers:
        parts[row.format.label] = parts.get(row.format.label, 0) + row.bytes
    parts["other tensors"] = report.bytes - sum(parts.values())
    scale = (_WIDTH - _LEFT - 100) / max(report.bytes_before, report.bytes, 1)
    shapes, x = [_bar(_LEFT, 4, report.bytes_before * scale, 20, _OTHER, "before")], float(_LEFT)
    for index, (label, size) in enumerate(parts.items()):
        text, left, top = f"{label}: {human_size(size)}", _LEFT + index % 4 * 200, 68 + index // 4 * 20
        colour = _COLOURS.get(label, _OTHER)
        shapes += [_bar(x, 32, size * scale, 20, colour, text), _bar(left, top, 10, 10, colour, text)]
        shapes.append(_text(left + 15, top + 9, text))
        x += size * scale
    for y, name, size in ((18, "Before", report.bytes_before), (46, "After", report.bytes)):
        shapes += [_text(0, y, name), _text(_LEFT + size * scale + 6, y, human_size(size))]
    return _figure("Size as a file", top + 20, shapes)


def layer_errors(layers: Rows) -> str:
    """The median error of each format, and the layers well above it. Where all are alike, a sentence."""
    formats = defaultdict(list)
    for row in layers:
        if row.error is not None:
            kind = f"{row.format.label}, {'output' if row.calibrated else 'weight'} error"
            formats[kind].append(Bar(row.layer, row.error, f"{row.error:.2%}"))
    typical, outliers = [], []
    for label, members in formats.items():
        median = statistics.median_low(bar.value for bar in members)
        typical.append(Bar(label, median, f"{median:.2%} in {counted(len(members), 'layer')}", False))
        outliers += [bar for bar in members if bar.value > _STANDS_OUT * median]
    if len(typical) < 2 and not outliers:
        return "".join(f"<p>{escape(bar.label)}: {bar.text}. None stands out.</p>" for bar in typical)
    worst = sorted(outliers, key=lambda bar: -bar.value)[:_MOST_ROWS]
    return bars("Median error" + f", and the worst of {len(outliers)} above it" * bool(worst), [*typical, *worst])


def error_against_size(ranking: Sequence[RankingRow]) -> str:
    points = [row for row in ranking if row.error > 0]
    if not points:
        return ""
    height, errors, widths = 460, [row.error for row in points], [row.bytes for row in points]
    low, high = min(errors) / 1.3, max(errors) * 1.3

    def place(error: float) -> float:
        return _TOP + height * math.log(high / error) / math.log(high / low)

    def across(size: int) -> float:
        return _LEFT + 70 + (_WIDTH - _LEFT - 200) * (size - min(widths)) / max(max(widths) - min(widths), 1)

    shapes = [_gridline(place(e), e) for e in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2) if low < e < high]
    shapes += [
        _text(across(size), _TOP + height + 16, human_size(size), "middle") for size in (min(widths), max(widths))
    ]
    places = [(across(row.bytes), place(row.error)) for row in points]
    for index, (row, (x, y)) in enumerate(zip(points, places, strict=True)):
        title = escape(f"{row.format}: {human_size(row.bytes)}, {row.error:.2%}")
        colour = _COLOURS.get(row.format, _OTHER)
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="5" fill="{colour}"><title>{title}</title></circle>')
        in_the_way = (0 < (u - x or other - index) < 110 and abs(y - v) < 14 for other, (u, v) in enumerate(places))
        side = -1 if any(in_the_way) else 1
        shapes.append(_text(x + 9 * side, y + 4, row.format, "start" if side > 0 else "end"))
    return _figure("Weight error against size; lower and further left is better", _TOP + height + 24, shapes)
