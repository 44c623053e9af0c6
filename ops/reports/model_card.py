"""A report as a model card: Markdown to publish beside the files. It names files, and never their folders."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ..errors import printable
from ..sizes import human_size
from . import report

_FRONT_MATTER = "---\nbase_model_relation: quantized\ntags:\n- comfyui\n- quantized\n---\n"


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]|#!~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(value))).translate(
        {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _formats(layers: report.Rows) -> str:
    by_format: dict[str, list[Mapping[str, Any]]] = {}
    for row in layers:
        by_format.setdefault(report.format_of(row), []).append(row)

    def mean(rows: report.Rows, calibrated: bool) -> str:
        return "" if (error := report.mean_error(rows, calibrated)) is None else f"{error:.2%}"

    return _table(
        ["Format", "Layers", "Size", "Mean weight error", "Mean output error, if calibrated"],
        (
            [label, len(rows), human_size(sum(row["bytes"] for row in rows)), mean(rows, False), mean(rows, True)]
            for label, rows in by_format.items()
        ),
    )


def _section(result: Mapping[str, Any]) -> list[str]:
    name = PurePath(result.get("output") or result["source"]).name
    if result["status"] == "failed":  # its message has paths
        return [f"# {_text(name)}", "This file failed. The converter's output says why."]
    parts = [f"# {_text(name)}"]
    if result["status"] == "planned":
        parts.append("This is a plan: no file was written, and no error was measured.")
    parts.append(f"{_text(result['verdict'] if result['status'] == 'verified' else report.summary(result))}.")
    if facts := report.provenance(result.get("record")):
        parts += ["## How it was made", _table(["Item", "Value"], facts.items())]
    if "layers" in result:
        parts += ["## Layers", _formats(result["layers"])]
        parts.append("Errors are relative L2, layer by layer against the source. They are not those of a picture.")
    if failed := [f"- {_text(c['name'])}: {_text(c['detail'])}" for c in result.get("checks", ()) if not c["passed"]]:
        parts += ["## Failed checks", "\n".join(failed)]
    if ranking := result.get("ranking"):
        header, *rows = report.ranking_cells(ranking)
        parts += ["## Other formats on these weights", _table(header, rows)]
    return [
        *parts,
        "## Use",
        "Load it with a loader of the comfy-w6a8 node pack for its kernels. To check a download, run "
        "`python -m nodes.quantize --verify FILE` in the pack's folder. The source's licence applies to this file.",
    ]


def _seal(text: str) -> str:
    """A link definition, which Markdown does not show."""
    return f"[comfy-w6a8]: #{zlib.crc32(text.encode(errors='backslashreplace')):08x}\n"


def card(results: Sequence[Mapping[str, Any]]) -> str:
    text = "\n\n".join([_FRONT_MATTER.rstrip(), *(part for result in results for part in _section(result))]) + "\n\n"
    return text + _seal(text)


def is_unedited(text: str) -> bool:
    """Whether this is a card as `card` wrote it. People add their own words to one before they publish it."""
    body = text[: -len(_seal(""))]
    return text == body + _seal(body)
