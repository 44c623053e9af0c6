"""Reports as files: JSON, a model card, or one HTML page with no script and nothing to fetch."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import W6A8Error
from ..files import output_file
from ..sizes import human_size
from ..sources.find import is_side_file
from . import charts, model_card, report

Results = Sequence[Mapping[str, Any]]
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


def _layers(layers: Results) -> str:
    ran = ["backend"] if layers and "backend" in layers[0] else []
    rows = (
        [
            row["layer"], "x".join(map(str, row["shape"])), report.format_of(row), human_size(row["bytes"]),
            report.error_of(row), *(row[key] for key in ran), row["reason"],
        ]
        for row in layers
    )  # fmt: skip
    table = _table(["Layer", "Shape", "Format", "Size", "Error", *map(str.title, ran), "Reason"], rows)
    return f"<details open><summary>All {len(layers)} layers</summary>{table}</details>"


def _section(result: Mapping[str, Any]) -> list[str]:
    parts = [_tag("h2", result["source"] or result["output"])]
    if result["status"] == "failed":
        return [*parts, _tag("p", f"Failed: {result['message']}", failed=True)]
    if result["status"] == "verified":
        errors = [(layer, f"{error:.2%}") for layer, error in result["errors"].items()]
        return [
            *parts,
            _tag("p", f"{result['output']}: {result['verdict']}."),
            *(_tag("p", note) for note in result["notes"]),
            *(_tag("p", f"{name}: {text}") for name, text in report.setting(result).items()),
            _table(["Layer", "Error"], errors) if errors else "",
        ]
    parts.append(_tag("p", f"{report.summary(result)} ({result['status']})"))
    parts += [_tag("p", f"{name}: {text}") for name, text in report.setting(result).items()]
    checks = [
        _tag("li", f"{'Passed' if c['passed'] else 'Failed'}, {c['name']}: {c['detail']}", not c["passed"])
        for c in result["checks"]
    ]
    parts += ["<ul>", *checks, *(_tag("li", note) for note in result["notes"]), "</ul>"]
    parts += [charts.sizes(result), charts.layer_errors(result["layers"])]
    if ranking := result.get("ranking"):
        header, *rows = report.ranking_cells(ranking)
        parts += [charts.error_against_size(ranking), _table(header, rows)]
    return [*parts, _layers(result["layers"])]


def _page(results: Results) -> str:
    return _HEAD + "".join("<section>" + "\n".join(_section(result)) + "</section>\n" for result in results)


def _json(results: Results) -> str:
    return json.dumps({"version": 1, "files": results}, indent=1)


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
