"""A report as one model card for all of its files, to publish beside them. It names files, and never their folders."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from ...kernels.log import printable
from ..errors import counted
from ..sizes import human_size
from . import report
from .card_report import card_size
from .credits import Credits, Licence
from .results import Converted, Failed, Inspected, Result, Verified

NO_LICENCE = "No licence was found in the source's header or model card. Look it up and add it before you publish."
# Hugging Face refuses a card whose licence is none of its identifiers. These are the ones that models usually have.
_IDENTIFIERS = (
    "apache-2.0", "mit", "bsd-3-clause", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0",
    "openrail", "openrail++", "creativeml-openrail-m", "gemma",
)  # fmt: skip
_LICENCE_NAME = re.compile(r"[a-z0-9.-]{1,100}")
_LINK = re.compile(r"https://[!-~]{1,500}")  # a relative one would lead nowhere in another repository
_MOST_QUOTED = 300  # characters. Some headers hold all of the terms
_MARKUP = re.compile(r"[\\`*\[\]|#!~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def _text(value: object) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(str(value)))
    return escaped.translate({ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"})


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _file_name(result: Result) -> str:
    return PurePath(result.source if isinstance(result, Inspected) else result.output or result.source or "").name


def _source_name(result: Converted) -> str:
    return result.credits.repository or PurePath(result.source).name


def _licence_fields(licence: Licence) -> dict[str, Any]:
    identifier = licence.text.lower()
    is_known = identifier in _IDENTIFIERS or (licence.stated_in == "model card" and _LICENCE_NAME.fullmatch(identifier))
    fields = {"license": identifier if is_known else "other"}
    if fields["license"] == "other" and _LICENCE_NAME.fullmatch(licence.name):
        fields["license_name"] = licence.name
    if fields["license"] == "other" and _LINK.fullmatch(licence.link):
        fields["license_link"] = licence.link
    return fields


def _front_matter(sources: Sequence[Credits]) -> str:
    """It has one licence for the whole repository, so it has none unless all sources state the same."""
    from huggingface_hub import CardData

    stated = {source.licences[0] if source.licences else None for source in sources}
    licence = stated.pop() if len(stated) == 1 else None
    data = CardData(
        **(_licence_fields(licence) if licence else {}),
        base_model=list(dict.fromkeys(source.repository for source in sources if source.repository)) or None,
        base_model_relation="quantized",
        tags=["comfyui", "quantized"],
    )
    return f"---\n{data.to_yaml()}\n---"


def _mean(rows: report.Rows, calibrated: bool) -> str:
    return "" if (error := report.mean_error(rows, calibrated)) is None else f"{error:.2%}"


def _overview(files: Sequence[Converted]) -> list[str]:
    def row(file: Converted) -> list[str]:
        layers, made, fits = file.report.layers, file.report.record, file.smallest_card
        errors = [f"{error} of {kind}" for kind in ("weight", "output") if (error := _mean(layers, kind == "output"))]
        return [
            _file_name(file),
            human_size(file.file_bytes),
            f"{file.bits_per_weight:.2f}",
            ", ".join(errors),
            f"{card_size(fits.memory) if fits.memory else 'None'}, for {fits.purpose}",
            report.loads_in(made) if made else "",
        ]

    largest_first = sorted(files, key=lambda file: (file.source, -file.file_bytes))
    header = ["File", "Size", "Bits a weight", "Mean error", "Smallest card", "Loads in"]
    return [
        _table(header, map(row, largest_first)),
        "Errors are relative L2, layer by layer against the source: of a layer's weight or, where it is calibrated, of "
        "its output. They are not those of a picture. The smallest card is calculated: with the comfy-w6a8 node pack "
        "it holds the whole model, a LoRA and the working memory. A smaller one runs it more slowly.",
    ]


def _quoted(licence: Licence) -> str:
    said = " ".join(", ".join(filter(None, (licence.text, licence.name, licence.link))).split())
    rest = f"... The whole text is in the source's {licence.stated_in}" if len(said) > _MOST_QUOTED else ""
    return f"Its {licence.stated_in} states: {_text(said[:_MOST_QUOTED])}{rest}."


def _licences(files: Sequence[Converted]) -> list[str]:
    lines = (
        f"- Source {_text(_source_name(file))}. {' '.join(map(_quoted, file.credits.licences)) or NO_LICENCE}"
        for file in files
    )
    return ["## Licence", "The source's licence applies to each file made from it.", "\n".join(dict.fromkeys(lines))]


def _formats(layers: report.Rows) -> str:
    by_format: dict[str, list[report.LayerRow]] = {}
    for row in layers:
        by_format.setdefault(row.format.label, []).append(row)
    return _table(
        ["Format", "Layers", "Size", "Mean weight error", "Mean output error, if calibrated"],
        (
            [label, len(rows), human_size(sum(row.bytes for row in rows)), _mean(rows, False), _mean(rows, True)]
            for label, rows in by_format.items()
        ),
    )


def _about_layers(model: report.Report) -> list[str]:
    parts = [_formats(model.layers)]
    if failed := [f"- {_text(check.name)}: {_text(check.detail)}" for check in model.checks if not check.passed]:
        parts += ["### Failed checks", "\n".join(failed)]
    if model.ranking:
        header, *rows = report.ranking_cells(model.ranking)
        parts += ["### Other formats on these weights", _table(header, rows)]
    return parts


def _section(result: Result) -> list[str]:
    parts = [f"## {_text(_file_name(result))}"]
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
        parts.append(_table(["How it was made", ""], facts.items()))
    return [*parts, *layers]


def _seal(text: str) -> str:
    """A link definition, which Markdown does not show."""
    return f"[comfy-w6a8]: #{zlib.crc32(text.encode(errors='backslashreplace')):08x}\n"


def card(results: Sequence[Result]) -> str:
    files = [result for result in results if isinstance(result, Converted)]
    names = list(dict.fromkeys(map(_source_name, files)))
    title = _text(names[0]) if len(names) == 1 else counted(len(names), "model") if names else "Models"
    parts = [
        _front_matter([file.credits for file in files]),
        f"# {title}, quantized for ComfyUI",
        *(_overview(files) if files else []),
        "## Use",
        "Load a file with a loader of the comfy-w6a8 node pack for its kernels. To check a download, run "
        "`python -m nodes.quantize --verify FILE` in the pack's folder.",
        *(_licences(files) if files else []),
        *(part for result in results for part in _section(result)),
    ]
    text = "\n\n".join(parts) + "\n\n"
    return text + _seal(text)


def is_unedited(text: str) -> bool:
    """Whether this is a card as `card` wrote it. People add their own words to one before they publish it."""
    body = text[: -len(_seal(""))]
    return text == body + _seal(body)
