"""The node that runs two models, or two text encoders, on the same inputs."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.reports import comparison
from ...ops.reports.as_json import plain
from ..compare import measure, mismatches
from ..compare.tasks import Denoising, Encoding
from ..host import notices, workflow
from . import common
from .calibrate import unrecorded
from .inspection import NO_REPORT, report_output, report_path, save_report_input

_PROMPT = "A lighthouse on a rocky coast at dusk, with waves breaking below and gulls overhead."


def _denoising(a: Any, b: Any, conditioning: Any, latent: Any, vae: Any, steps: int, seed: int) -> Denoising:
    if not conditioning or latent is None:
        raise W6A8Error("the models have nothing to run on", "Connect a conditioning and a latent")
    mismatches.check_models(a, b)
    task = Denoising(a, conditioning, latent, steps, seed)
    mismatches.check_latent(task.latent, a)
    if vae is not None:
        mismatches.check_vae(vae, task.latent)
    return task


def _save(path: Path, results: list[comparison.Comparison]) -> None:
    if path.suffix == ".html":
        text = comparison.as_page(results, Path(folder_paths.get_temp_directory()))
    else:
        text = json.dumps({"version": 1, "comparisons": plain(results)}, indent=1)
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


class W6A8Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        first, second = "The reference, usually the original.", "The one to judge, usually the quantized one."
        return io.Schema(
            node_id="W6A8Compare",
            search_aliases=["benchmark models", "quantization error", "a/b test"],
            display_name="Compare (W6A8)",
            category=common.CATEGORY,
            description="Runs two models, or two text encoders, on the same inputs, and tells how the second stands "
            "against INT8, FP8 and INT4, with time and memory.",
            inputs=[
                io.Model.Input("model_a", optional=True, tooltip=first),
                io.Model.Input("model_b", optional=True, tooltip=second),
                io.Conditioning.Input("conditioning", optional=True, tooltip="For models: your positive prompt."),
                io.Latent.Input("latent", optional=True, tooltip="For models: an empty latent of your usual size."),
                io.Clip.Input("clip_a", optional=True, tooltip=first),
                io.Clip.Input("clip_b", optional=True, tooltip=second),
                io.String.Input(
                    "text", default=_PROMPT, multiline=True, optional=True, tooltip="For encoders: one prompt a line."
                ),
                io.Int.Input(
                    "steps", default=4, min=1, max=100, optional=True,
                    tooltip="For models: at how many noise levels to compare them. For pictures, your usual steps.",
                ),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**63 - 1, control_after_generate=False, optional=True,
                    advanced=True, tooltip="For models: the seed of the noise.",
                ),
                io.Vae.Input("vae", optional=True, tooltip="For models: connect it to see the two pictures."),
                io.Boolean.Input(
                    "references", default=True, optional=True,
                    tooltip="Also measure A in INT8, FP8 and INT4, for the verdict. That is three more runs.",
                ),
                save_report_input(),
            ],
            outputs=[io.String.Output("report")],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    @notices.shown
    def execute(
        cls, model_a: Any = None, model_b: Any = None, conditioning: Any = None, latent: Any = None,
        clip_a: Any = None, clip_b: Any = None, text: str = _PROMPT, steps: int = 4, seed: int = 0, vae: Any = None,
        references: bool = True, save_report: str = NO_REPORT,
    ) -> io.NodeOutput:  # fmt: skip
        models, clips = (sum(side is not None for side in pair) for pair in ((model_a, model_b), (clip_a, clip_b)))
        if 1 in (models, clips) or not models + clips:
            raise W6A8Error("Compare (W6A8) needs a pair", "Connect model_a and model_b, or clip_a and clip_b")
        jobs: list[tuple[Any, Any, Denoising | Encoding, Any]] = []
        if models:
            jobs.append((model_a, model_b, _denoising(model_a, model_b, conditioning, latent, vae, steps, seed), vae))
        if clips:
            jobs.append((clip_a, clip_b, Encoding(text), None))

        prompt, node_id = (cls.hidden.prompt, cls.hidden.unique_id) if cls.hidden else ({}, "")
        results = []
        for a, b, task, decoder in jobs:
            called = [workflow.lineage(prompt, node_id, f"{task.source.lower()}_{side}") for side in "ab"]
            results.append(measure.compare(unrecorded(a), unrecorded(b), called, task, references, decoder))
        if path := report_path("compare", save_report):
            _save(path, results)
        return report_output(results, path)
