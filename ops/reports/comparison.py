"""The result of Compare as text, and as one HTML page with no script and nothing to fetch."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from ..errors import printable
from ..sizes import human_size
from . import charts, report

Result = Mapping[str, Any]
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>W6A8 comparison</title>
<style>
html { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: auto; padding: 1rem }
figure { margin: 1.5rem 0 } figcaption { font-weight: 600 } text { fill: currentColor; font-size: 12px }
.pictures { display: flex; gap: 1rem } .pictures figure { flex: 1 } img { width: 100% }
</style>
<h1>W6A8 comparison</h1>
"""


def _percent(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.2%}"


def _names(result: Result) -> list[str]:
    return [f"{side.upper()} is {result[side]['name']}" for side in "ab" if result[side]["name"]]


def _costs(result: Result) -> str:
    def cells(name: str) -> tuple[str, ...]:
        side = result[name.lower()]
        peak = "not measured off CUDA" if side["peak_bytes"] is None else human_size(side["peak_bytes"])
        return name, f"{side['seconds'] * 1e3:,.1f} ms", human_size(side["bytes"]), peak

    header = ("", "A step" if result["source"] == "MODEL" else "A prompt", "Weights", "Peak VRAM")
    return report.columns([header, cells("A"), cells("B")])


def _errors(result: Result) -> list[tuple[str, float | None, bool]]:
    """Label, error, and whether it is B's: first B among the references, then B case by case."""
    overall = [("B", result["error"], True), *((row["format"], row["error"], False) for row in result["references"])]
    cases = [(f"B, {case['label']}", case["error"], True) for case in result["cases"]]
    return [*sorted(overall, key=lambda row: row[1] or 0), *cases]


def as_text(result: Result) -> str:
    errors = report.columns([(_percent(error), printable(label)) for label, error, _ in _errors(result)])
    lines = [result["summary"], *map(printable, _names(result)), _costs(result), errors, result["references_note"]]
    return "\n".join(filter(None, lines))


def _picture(side: str, path: Path) -> str:
    source = f"data:image/png;base64,{b64encode(path.read_bytes()).decode()}"
    return f'<figure><img alt="The picture of {side}" src="{source}"><figcaption>{side}</figcaption></figure>'


def _section(result: Result, picture_folder: Path) -> str:
    rows = [charts.Bar(label, error or 0, _percent(error), own) for label, error, own in _errors(result)]
    pictures = [_picture(side.upper(), picture_folder / name) for side, name in result.get("pictures", {}).items()]
    parts = [
        f"<h2>{escape(result['verdict'])}</h2>",
        *(f"<p>{escape(line)}</p>" for line in (*_names(result), result["summary"])),
        f'<div class="pictures">{"".join(pictures)}</div>',
        charts.bars("Difference from A", rows),
        f"<p>{escape(result['references_note'])}</p>",
        f"<pre>{escape(_costs(result))}</pre>",
    ]
    return "\n".join(parts)


def as_page(results: Sequence[Result], picture_folder: Path) -> str:
    return _HEAD + "\n".join(_section(result, picture_folder) for result in results)
