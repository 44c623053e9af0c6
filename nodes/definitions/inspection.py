"""The node that tells what is in a model, and which kernels ran it."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...ops.reports import report, report_file
from ...ops.reports.as_json import plain
from ..host import notices, workflow
from ..inspection import loras
from ..inspection.model import inspect_loaded
from . import common

NO_REPORT = "none"


def save_report_input() -> Any:
    return io.Combo.Input(
        "save_report", [NO_REPORT, "html", "json"], default=NO_REPORT, optional=True,
        tooltip="Also write the report to output/w6a8_reports.",
    )  # fmt: skip


def report_path(stem: str, kind: str) -> Path | None:
    """`kind` is the value of `save_report_input`."""
    if kind == NO_REPORT:
        return None
    root = folder_paths.get_output_directory()
    directory, stem, counter, _, _ = folder_paths.get_save_image_path(f"w6a8_reports/{stem}", root)
    return Path(directory, f"{stem}_{counter:05}_.{kind}")


def report_output(results: Sequence[object], path: Path | None, **ui: list[str]) -> io.NodeOutput:
    """The results as text for the node's output, and as data for its panel."""
    saved = path.relative_to(folder_paths.get_output_directory()).as_posix() if path else None
    text = "\n\n".join(map(str, results)) + (f"\n\nSaved as {saved}" if saved else "")
    return io.NodeOutput(text, ui={"w6a8": [plain(result) | {"report_file": saved} for result in results], **ui})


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
                save_report_input(),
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
        save_report: str = NO_REPORT,
    ) -> io.NodeOutput:  # fmt: skip
        common.require_input("Inspect (W6A8)", model, clip)
        prompt, node_id = (cls.hidden.prompt, cls.hidden.unique_id) if cls.hidden else ({}, "")
        results = []
        for kind, subject in (("model", model), ("clip", clip)):
            if subject is not None:
                name, files = workflow.lineage(prompt, node_id, kind), loras.files_on_the_way(prompt, node_id, kind)
                results.append(inspect_loaded(subject, name, rank_formats, after, files))
        if path := report_path("inspect", save_report):
            report_file.write(path, results)
        of_files = [made for result in results if (made := result.report.record) and made.crc32]
        return report_output(results, path, text=[line for made in of_files for line in report.provenance_lines(made)])
