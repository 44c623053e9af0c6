"""A report as a model card: Markdown to publish beside the files. It names files, and never their folders."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from ...kernels.log import printable
from ..sizes import human_size
from . import report
from .results import Converted, Failed, Result, Verified

_FRONT_MATTER = "---\nbase_model_relation: quantized\ntags:\n- comfyui\n- quantized\n---\n"


def _text(value: object) -> str:
    return re.sub(r"[\\`*\[\]|#!~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(str(value))).translate(
        {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _formats(layers: report.Rows) -> str:
    by_format: dict[str, list[report.LayerRow]] = {}
    for row in layers:
        by_format.setdefault(row.format.label, []).append(row)

    def mean(rows: report.Rows, calibrated: bool) -> str:
        return "" if (error := report.mean_error(rows, calibrated)) is None else f"{error:.2%}"

    return _table(
        ["Format", "Layers", "Size", "Mean weight error", "Mean output error, if calibrated"],
        (
            [label, len(rows), human_size(sum(row.bytes for row in rows)), mean(rows, False), mean(rows, True)]
            for label, rows in by_format.items()
        ),
    )


def _about_layers(model: report.Report) -> list[str]:
    parts = ["## Layers", _formats(model.layers)]
    parts.append("Errors are relative L2, layer by layer against the source. They are not those of a picture.")
    if failed := [f"- {_text(check.name)}: {_text(check.detail)}" for check in model.checks if not check.passed]:
        parts += ["## Failed checks", "\n".join(failed)]
    if model.ranking:
        header, *rows = report.ranking_cells(model.ranking)
        parts += ["## Other formats on these weights", _table(header, rows)]
    return parts


def _section(result: Result) -> list[str]:
    parts = [f"# {_text(PurePath(result.output if isinstance(result, Converted | Verified) else result.source).name)}"]
    if isinstance(result, Failed):  # its message has paths
        return [*parts, "This file failed. The converter's output says why."]
    if isinstance(result, Verified):
        summary, made, layers = str(result), result.record, []
    else:
        summary, made, layers = report.summary(result.report), result.report.record, _about_layers(result.report)
        if result.status == "planned":
            parts.append("This is a plan: no file was written, and no error was measured.")
    parts.append(f"{_text(summary)}.")
    if facts := report.provenance(made):
        parts += ["## How it was made", _table(["Item", "Value"], facts.items())]
    return [
        *parts,
        *layers,
        "## Use",
        "Load it with a loader of the comfy-w6a8 node pack for its kernels. To check a download, run "
        "`python -m nodes.quantize --verify FILE` in the pack's folder. The source's licence applies to this file.",
    ]


def _seal(text: str) -> str:
    """A link definition, which Markdown does not show."""
    return f"[comfy-w6a8]: #{zlib.crc32(text.encode(errors='backslashreplace')):08x}\n"


def card(results: Sequence[Result]) -> str:
    text = "\n\n".join([_FRONT_MATTER.rstrip(), *(part for result in results for part in _section(result))]) + "\n\n"
    return text + _seal(text)


def is_unedited(text: str) -> bool:
    """Whether this is a card as `card` wrote it. People add their own words to one before they publish it."""
    body = text[: -len(_seal(""))]
    return text == body + _seal(body)
