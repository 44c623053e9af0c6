"""The nodes that quantize a loaded MODEL or CLIP."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.layer_kinds import needs_calibration
from ...ops.planning.options import Options
from ...ops.reports import report
from ..calibration import one_click
from ..calibration.prompt_runs import CannotRunError, EncoderRuns, MadeUpRuns, PromptRuns, SamplerRuns, why_no_prompts
from ..host import compat, notices, workflow
from ..host.progress import Stretch
from ..loading import conversions, fit
from ..loading.in_memory import quantize
from ..loading.model_origin import header_of
from ..lora import bypass
from ..patches.attention import DEFAULT, attention_input, choose_attention
from . import calibrate, common

ON_A_GPU, ALWAYS, NEVER = "on a GPU", "always", "never"


def _not_recording(subject: Any) -> Any:
    return calibrate.unrecorded(bypass.as_patches(subject))


def quantize_loaded(
    subject: Any, options: Options, weight_only: bool = False, calibration: str = "", progress: Stretch | None = None
) -> Any:
    """`calibration` is a name that was given to the Calibrate node."""
    if not calibration:
        return quantize(bypass.as_patches(subject), options, weight_only, {}, progress)
    files = calibrate.recorded_files(calibration, compat.patcher_of(subject))
    # Or using the result would change the statistics, and so quantize again at every run.
    return quantize(_not_recording(subject), options, weight_only, files, progress)


def _can_gain(result: Any) -> bool:
    plans = (planned for origin in header_of(compat.patcher_of(result)) for planned, _ in origin.layers.values())
    return any(planned.format and needs_calibration(planned.name) for planned in plans)


def _further_inputs() -> list[Any]:
    return [
        common.budget_input(),
        io.String.Input(
            "calibration", default="", optional=True,
            tooltip="The name that you gave to Calibrate (W6A8). It takes the place of the built-in prompts.",
        ),
        common.after_input("Only when Calibrate is in this workflow: the output of the last sampler that it records."),
        "format",
    ]  # fmt: skip


def _nothing_to_calibrate(subject: Any) -> str:
    loader = "Load CLIP" if compat.patcher_of(subject).is_clip else "Load Diffusion Model"
    return (
        "Not calibrated, because this node quantized no Linear layer. If a W6A8 loader has done that already, turn on "
        f"calibrate there, or load the original with {loader}."
    )


def _execute(
    node: Any, subject: Any, runs: PromptRuns | None, progress: Stretch, weight_only: bool = False, budget: str = "",
    calibration: str = "", after: Any = None, output_size: str = "", is_asked: bool = True, **settings: Any,
) -> io.NodeOutput:  # fmt: skip
    """With `runs` and no calibration of the user's own, it calibrates on those. `is_asked`: the user wants them."""
    conversions.require_readable(subject)
    options, remarks = fit.for_loaded(subject, conversions.options_from(**settings), budget, output_size)
    if (name := calibration.strip()) and node.hidden is not None:
        workflow.require_recording_done(
            node.hidden.prompt, node.hidden.unique_id, name, compat.patcher_of(subject).is_clip
        )
    if runs and not name:
        subject = _not_recording(subject)
        result, verdict = one_click.calibrated(
            subject,
            runs,
            partial(quantize, subject, options, weight_only),
            _can_gain,
            progress,
            options.budget is not None,
        )
        if is_asked and not verdict:
            notices.warn(_nothing_to_calibrate(subject))
        remarks = [*verdict, *remarks]
    else:
        result = quantize_loaded(subject, options, weight_only, name, progress)
        remarks += [f"The calibration {name!r} takes the place of the {runs.noun}s."] if runs else []
    progress.finish()
    reports = compat.patcher_of(result).get_attachment(conversions.REPORTS)
    return io.NodeOutput(result, ui={"text": ["; ".join(map(report.summary, reports)), *remarks]})


def _execute_if_it_runs(execute: Callable[..., io.NodeOutput], runs: PromptRuns | None, why_not: str = "") -> Any:
    """The user gave no input that could be wrong, so a model that does not run must not cost the result."""
    if runs:
        try:
            return execute(runs=runs)
        except CannotRunError as error:
            why_not = f"{error.problem}."
    output = execute(runs=None)
    if _can_gain(output.args[0]):
        output.ui["text"].append(f"Not calibrated, because {why_not}")
    return output


def _why_not_calibrate(clip: Any) -> str:
    return why_no_prompts(clip) or ("that is slow without a GPU" if clip.patcher.load_device.type == "cpu" else "")


class W6A8QuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeModel",
            search_aliases=["convert model", "6-bit", "int6", "fit vram"],
            has_intermediate_output=True,
            display_name="Quantize Model (W6A8)",
            category=common.CATEGORY,
            description="Makes a quantized copy of a model. LoRAs on it are merged first, in full precision.",
            inputs=common.with_settings(
                io.Model.Input("model", tooltip="It stays as it is."),
                *common.FIRST_SETTINGS,
                *_further_inputs(),
                attention_input(),
                common.output_size_input(),
                io.Clip.Input(
                    "clip", optional=True,
                    tooltip="With a latent: calibrate on built-in prompts, for less error at the same size. "
                    "It takes as long as sampling some 15 to 30 short runs.",
                ),
                io.Latent.Input("latent", optional=True, tooltip="With a CLIP: an empty latent of your usual size."),
                io.Int.Input(
                    "calibration_steps", default=8, min=1, max=100, optional=True, advanced=True,
                    tooltip="Sampling steps for each built-in prompt.",
                ),
                common.setting_input(
                    "calibrate",
                    "Calibrate with no CLIP and no latent, for less error at the same size. It takes as long as "
                    "sampling a few pictures.",
                ),
            ),
            outputs=[io.Model.Output()],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, calibration: str | None = "", **rest: Any) -> Any:
        return calibrate.fingerprint(calibration, clip=False)

    @classmethod
    @notices.shown
    def execute(
        cls, model: Any, attention: str = DEFAULT, clip: Any = None, latent: Any = None, calibration_steps: int = 8,
        calibrate: bool = False, **settings: Any,
    ) -> io.NodeOutput:  # fmt: skip
        if (clip is None) != (latent is None):
            problem = "calibrating on the built-in prompts needs both a CLIP and a latent"
            raise W6A8Error(problem, f"Connect the {'CLIP' if clip is None else 'latent'} too, or neither")
        execute = partial(_execute, cls, model, progress=Stretch(), **settings)
        if clip is not None:
            output = execute(runs=SamplerRuns(_not_recording(clip), latent, calibration_steps))
        else:
            output = _execute_if_it_runs(execute, MadeUpRuns()) if calibrate else execute(runs=None)
        choose_attention(output.args[0], attention)
        return output


class W6A8QuantizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeTextEncoder",
            search_aliases=["quantize clip", "convert t5", "6-bit", "int6"],
            has_intermediate_output=True,
            display_name="Quantize Text Encoder (W6A8)",
            category=common.CATEGORY,
            description="Makes a quantized copy of a text encoder. LoRAs on it are merged first, in full precision.",
            inputs=common.with_settings(
                io.Clip.Input("clip", tooltip="It stays as it is."),
                common.weight_only_input(),
                *common.FIRST_SETTINGS,
                *_further_inputs(),
                io.Combo.Input(
                    "auto_calibrate", [ON_A_GPU, ALWAYS, NEVER], default=ON_A_GPU, optional=True,
                    tooltip="Calibrate on built-in image and video prompts, for less error at the same size. "
                    "The gain is checked on other prompts, and shown.",
                ),
            ),
            outputs=[io.Clip.Output()],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, calibration: str | None = "", **rest: Any) -> Any:
        return calibrate.fingerprint(calibration, clip=True)

    @classmethod
    @notices.shown
    def execute(
        cls, clip: Any, weight_only: bool = False, auto_calibrate: str = ON_A_GPU, **settings: Any
    ) -> io.NodeOutput:
        execute = partial(_execute, cls, clip, progress=Stretch(), weight_only=weight_only, **settings)
        if auto_calibrate != ON_A_GPU or settings.get("calibration", "").strip():
            return execute(runs=EncoderRuns() if auto_calibrate == ALWAYS else None)
        if why_not := _why_not_calibrate(clip):
            remark = f"{why_not}. To calibrate all the same, set auto_calibrate to always."
            return _execute_if_it_runs(execute, None, remark)
        return _execute_if_it_runs(partial(execute, is_asked=False), EncoderRuns())
