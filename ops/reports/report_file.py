"""Reports as files: JSON, a model card, or one HTML page with no script and nothing to fetch."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from ..errors import W6A8Error, counted
from ..files import output_file
from ..sizes import human_size
from ..sources.find import is_side_file
from . import charts, model_card, report
from .as_json import plain
from .results import Converted, Failed, Result, Verified

Results = Sequence[Result]
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>W6A8 report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
section { border-top: 1px solid #8886; margin-top: 2rem }
figure { margin: 1.5rem 0 } figcaption, summary { font-weight: 600; margin-bottom: .4rem }
svg text { fill: currentColor; font-size: 12px } svg line { stroke: #8885 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; margin: 1rem 0 }
th, td { text-align: left; padding: .2rem 1rem .2rem 0; border-bottom: 1px solid #8883; overflow-wrap: break-word }
.failed { color: #d9392e; font-weight: 600 }
</style>
<h1>W6A8 report</h1>
"""


def _tag(name: str, text: object, failed: bool = False) -> str:
    return f"<{name}{' class=failed' if failed else ''}>{escape(str(text))}</{name}>"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[_tag("th", cell) for cell in header], *([_tag("td", cell) for cell in row] for row in rows)]
    return "<table>" + "\n".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def _layers(layers: report.Rows) -> str:
    loaded = any(row.backend for row in layers)
    rows = (
        [
            row.layer, "x".join(map(str, row.shape)), row.format.label, human_size(row.bytes),
            row.error_text, *[row.backend] * loaded, row.reason,
        ]
        for row in layers
    )  # fmt: skip
    table = _table(["Layer", "Shape", "Format", "Size", "Error", *["Backend"] * loaded, "Reason"], rows)
    return f"<details open><summary>{counted(len(layers), 'layer')}</summary>{table}</details>"


def _section(result: Result) -> list[str]:
    if isinstance(result, Failed):
        return [_tag("h2", result.source), _tag("p", f"Failed: {result.message}", failed=True)]
    if isinstance(result, Verified):
        lines = [f"{result.output}: {result}.", *result.notes, *report.provenance_lines(result.record)]
        errors = [(layer, f"{error:.2%}") for layer, error in result.errors.items()]
        table = _table(["Layer", "Error"], errors) if errors else ""
        return [_tag("h2", result.source or result.output), *(_tag("p", line) for line in lines), table]

    model, notes = result.report, [note.text for note in result.report.notes]
    if isinstance(result, Converted):
        title, lines, attention = result.source, report.provenance_lines(model.record), None
    else:
        title, lines, attention = result.name or result.source, result.setting(), result.attention
        notes += result.remarks()
    parts = [_tag("h2", title), *(_tag("p", line) for line in (f"{report.summary(model)} ({result.status})", *lines))]
    checks = [
        _tag("li", f"{'Passed' if c.passed else 'Failed'}, {c.name}: {c.detail}", not c.passed) for c in model.checks
    ]
    parts += ["<ul>", *checks, *(_tag("li", note) for note in notes), "</ul>"]
    parts += [charts.sizes(model, attention["seconds"] if attention else None), charts.layer_errors(model.layers)]
    if model.ranking:
        header, *rows = report.ranking_cells(model.ranking)
        parts += [charts.error_against_size(model.ranking), _table(header, rows)]
    return [*parts, _layers(model.layers)]


def _page(results: Results) -> str:
    return _HEAD + "".join("<section>" + "\n".join(_section(result)) + "</section>\n" for result in results)


def _json(results: Results) -> str:
    return json.dumps({"version": 1, "files": plain(results)}, indent=1)


class _Kind(NamedTuple):
    text: Callable[[Results], str]
    is_ours: Callable[[str], bool]


_JSON = _Kind(_json, lambda text: text.startswith(_json([]).partition("[")[0]))
_PAGE = _Kind(_page, lambda text: text.startswith(_HEAD.partition("<style>")[0]))
_KINDS = {".json": _JSON, ".html": _PAGE, ".htm": _PAGE, ".md": _Kind(model_card.card, model_card.is_unedited)}


def _is_earlier_report(path: Path) -> bool:
    """An empty file counts too: nothing is lost with it."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
    return text is not None and (not text or _KINDS[path.suffix.lower()].is_ours(text))


def require_free(path: Path, force: bool) -> None:
    """Refuse a name under which a report would destroy something, or cannot be written."""
    if path.suffix.lower() not in _KINDS or path.is_dir():
        raise W6A8Error("a report is a .json, .html or .md file", "Change its name", file=path)
    if path.exists() and not _is_earlier_report(path):
        if is_side_file(path.name):
            raise W6A8Error("it is a part of a model", "Give the report another name", file=path)
        if not force:
            problem = "it exists, and is not a report as the converter left it"
            raise W6A8Error(problem, "Give the report another name, or pass --force to replace it", file=path)
    output_file.make_room(path, 0)


def write(path: Path, results: Results, force: bool = False) -> None:
    content = _KINDS[path.suffix.lower()].text(results).encode(errors="backslashreplace")
    with output_file.create(path, len(content), replace=force or _is_earlier_report(path)) as file:
        file.write(content)
