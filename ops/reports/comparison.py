"""The result of Compare: as data, as text, and as one HTML page with no script and nothing to fetch."""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from ...kernels.log import printable
from ..sizes import human_size
from . import charts, report

ALIKE = 1.2  # two errors within this factor are about the same
BROKEN = 0.5  # unrelated outputs of the same size differ by 1.41
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>W6A8 comparison</title>
<style>
html { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: auto; padding: 1rem }
figure { margin: 1.5rem 0 } figcaption { font-weight: 600 } text { fill: currentColor; font-size: 12px }
.pictures { display: flex; gap: 1rem } .pictures figure { flex: 1 } img { width: 100% }
</style>
<h1>W6A8 comparison</h1>
"""


@dataclass(frozen=True)
class Side:
    name: str  # the files and nodes that made it
    seconds: float
    peak_bytes: int | None
    bytes: int


@dataclass(frozen=True)
class Reference:
    format: str
    error: float | None


@dataclass(frozen=True)
class Case:
    label: str
    error: float | None
    cosine: float | None


@dataclass(frozen=True)
class Comparison:
    """Errors are relative to A's output, and None where they are not a number."""

    source: str  # "MODEL" or "CLIP"
    device: str
    error: float | None
    cosine: float | None
    a: Side
    b: Side
    references: list[Reference]
    references_note: str
    cases: list[Case]
    pictures: dict[str, str] | None = None  # names in ComfyUI's temp folder, by side

    @property
    def broken(self) -> bool:
        return self.error is None or self.cosine is None or self.error >= BROKEN

    @property
    def verdict(self) -> str:
        return judge(None if self.cosine is None else self.error, {row.format: row.error for row in self.references})

    @property
    def summary(self) -> str:
        line = f"{self.source}: {self.verdict}"
        if self.error is None or self.cosine is None:
            return line
        difference = f"{self.error:.2%}, cosine {self.cosine:.5f}"
        return f"{line}. B differs from A by {difference}, and takes {self.b.seconds / self.a.seconds:.2f} of its time"

    def __str__(self) -> str:
        errors = report.columns([(_percent(error), printable(label)) for label, error, _ in _errors(self)])
        lines = [self.summary, *map(printable, _names(self)), _costs(self), errors, self.references_note]
        return "\n".join(filter(None, lines))


def judge(error: float | None, references: Mapping[str, float | None]) -> str:
    """An error in words, by the errors that known formats give on the same model and inputs."""
    if error is None:
        return "An output is all zero, NaN or infinite"
    if error == 0:
        return "B gives exactly the same output as A"
    if error >= BROKEN:
        return "B is broken, or is another model than A"
    known = sorted((value, name) for name, value in references.items() if value)
    if not known:
        return "No verdict: no other format was measured"
    distance, nearest = min((abs(math.log(error / value)), name) for value, name in known)
    if distance <= math.log(ALIKE):
        return f"B is about the same as {nearest}"
    ahead = [name for value, name in known if value < error]
    behind = [name for value, name in known if value > error]
    if not ahead:
        return f"B is closer to A than {behind[0]}"
    if not behind:
        return f"B is further from A than {ahead[-1]}"
    return f"B is closer to A than {behind[0]}, but not as close as {ahead[-1]}"


def _percent(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.2%}"


def _names(result: Comparison) -> list[str]:
    return [f"{letter} is {side.name}" for letter, side in (("A", result.a), ("B", result.b)) if side.name]


def _costs(result: Comparison) -> str:
    def cells(name: str, side: Side) -> tuple[str, ...]:
        peak = "not measured off CUDA" if side.peak_bytes is None else human_size(side.peak_bytes)
        return name, f"{side.seconds * 1e3:,.1f} ms", human_size(side.bytes), peak

    header = ("", "A step" if result.source == "MODEL" else "A prompt", "Weights in memory", "Peak VRAM")
    return report.columns([header, cells("A", result.a), cells("B", result.b)])


def _errors(result: Comparison) -> list[tuple[str, float | None, bool]]:
    """Label, error, and whether it is B's: first B among the references, then B case by case."""
    overall = [("B", result.error, True), *((row.format, row.error, False) for row in result.references)]
    cases = [(f"B, {case.label}", case.error, True) for case in result.cases]
    return [*sorted(overall, key=lambda row: row[1] or 0), *cases]


def _picture(side: str, path: Path) -> str:
    source = f"data:image/png;base64,{b64encode(path.read_bytes()).decode()}"
    return f'<figure><img alt="The picture of {side}" src="{source}"><figcaption>{side}</figcaption></figure>'


def _section(result: Comparison, picture_folder: Path) -> str:
    rows = [charts.Bar(label, error or 0, _percent(error), own) for label, error, own in _errors(result)]
    pictures = [_picture(side.upper(), picture_folder / name) for side, name in (result.pictures or {}).items()]
    parts = [
        f"<h2>{escape(result.verdict)}</h2>",
        *(f"<p>{escape(line)}</p>" for line in (*_names(result), result.summary)),
        f'<div class="pictures">{"".join(pictures)}</div>',
        charts.bars("Difference from A", rows),
        f"<p>{escape(result.references_note)}</p>",
        f"<pre>{escape(_costs(result))}</pre>",
    ]
    return "\n".join(parts)


def as_page(results: Sequence[Comparison], picture_folder: Path) -> str:
    return _HEAD + "\n".join(_section(result, picture_folder) for result in results)
