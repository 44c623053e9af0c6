"""The node that tells what is in a model, and which kernels ran it."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...ops.errors import printable
from ...ops.reports import report, report_file
from ...ops.sizes import human_size
from ..compare import names
from ..host import notices
from ..inspection import loras
from ..inspection.model import inspect_loaded
from . import common

_NO_REPORT = "none"


def _remarks(result: dict[str, Any]) -> list[str]:
    """What a page or a text says beyond what every report has."""
    about_running = [result[key]["text"] for key in ("fusion", "attention") if result.get(key, {}).get("text")]
    return [*(printable(lora["text"]) for lora in result["loras"]), *about_running]


def as_text(result: dict[str, Any]) -> str:
    cells = [
        (
            printable(row["layer"]), row["label"], human_size(row["bytes"]),
            report.error_of(row), row["backend"], row["reason"],
        )
        for row in result["layers"]
    ]  # fmt: skip
    lines = [printable(result["name"])] if result["name"] else []
    lines += [result["summary"], *(f"{name}: {text}" for name, text in report.setting(result).items())]
    lines += _remarks(result)
    lines += [f"Failed check, {c['name']}: {c['detail']}" for c in result["checks"] if not c["passed"]]
    lines += [f"Note: {note}" for note in result["notes"]]
    if "ranking" in result:
        lines += ["", report.ranking_table(result["ranking"])]
    return "\n".join([*lines, "", report.columns([("Layer", "Format", "Size", "Error", "Backend", "Reason"), *cells])])


def _save(results: list[dict[str, Any]], kind: str) -> str:
    root = folder_paths.get_output_directory()
    directory, stem, counter, _, _ = folder_paths.get_save_image_path("w6a8_reports/inspect", root)
    path = Path(directory, f"{stem}_{counter:05}_.{kind}")
    if kind == "html":  # its heading is the source
        results = [
            one | {"source": one["name"] or one["source"], "notes": one["notes"] + _remarks(one)} for one in results
        ]
    report_file.write(path, results)
    return path.relative_to(root).as_posix()


class W6A8Inspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = "Connect a model, a text encoder or both."
        return io.Schema(
            node_id="W6A8Inspect",
            search_aliases=["model info", "layer error", "which backend", "why slow"],
            display_name="Inspect (W6A8)",
            category=common.CATEGORY,
            description="Shows where the bytes and the time go, errors, LoRAs, kernels, and what suits this card.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip=either),
                io.Clip.Input("clip", optional=True, tooltip=either),
                common.after_input("The output of a sampler or text encode, to see what really ran, and at what size."),
                io.Boolean.Input(
                    "rank_formats", default=False, optional=True,
                    tooltip="Compare W6A8 with FP8, INT8, NVFP4 and others on these weights. Needs the original model.",
                ),
                io.Combo.Input(
                    "save_report", [_NO_REPORT, "html", "json"], default=_NO_REPORT, optional=True,
                    tooltip="Also write the report to output/w6a8_reports.",
                ),
            ],
            outputs=[io.String.Output("report")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex  # what has run changes while the inputs do not

    @classmethod
    @notices.shown
    def execute(
        cls, model: Any = None, clip: Any = None, after: Any = None, rank_formats: bool = False,
        save_report: str = _NO_REPORT,
    ) -> io.NodeOutput:  # fmt: skip
        common.require_input("Inspect (W6A8)", model, clip)
        prompt, node_id = (cls.hidden.prompt, cls.hidden.unique_id) if cls.hidden else ({}, "")
        results: list[dict[str, Any]] = [
            inspect_loaded(subject, rank_formats, after, loras.files_on_the_way(prompt, node_id, kind))
            | {"name": names.lineage(prompt, node_id, kind)}
            for kind, subject in (("model", model), ("clip", clip))
            if subject is not None
        ]
        saved = None if save_report == _NO_REPORT else _save(results, save_report)
        text = "\n\n".join(map(as_text, results)) + (f"\n\nSaved as {saved}" if saved else "")
        of_files = [result["record"] for result in results if result["record"] and result["record"]["checksums"]]
        lines = [f"{name}: {value}" for made in of_files for name, value in report.provenance(made).items()]
        return io.NodeOutput(text, ui={"w6a8": [result | {"report_file": saved} for result in results], "text": lines})
