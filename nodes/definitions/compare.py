"""The node that runs two models, or two text encoders, on the same inputs."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import comfy.utils
import torch
from comfy_api.latest import io
from torch import Tensor

from ...ops.errors import W6A8Error, printable
from ...ops.reports import report
from ..host import compat
from . import calibrate, common

_PROMPT = "A lighthouse on a rocky coast at dusk, with waves breaking below and gulls overhead."


class _Trial:
    """The outputs and times of one model, with the card to itself."""

    def __init__(self, subject: Any, bar: Any) -> None:
        self.subject = subject.clone()
        self.patcher, self._bar = compat.patcher_of(self.subject), bar
        calibrate.stop_recording(self.patcher)
        self.outputs: list[Tensor] = []
        self._seconds: list[float] = []
        self._device = self.patcher.load_device
        self._on_gpu = self._device.type == "cuda"
        comfy.model_management.unload_all_models()
        self._held_before = torch.cuda.memory_allocated(self._device) if self._on_gpu else 0

    def _now(self) -> float:
        comfy.model_management.synchronize()
        return time.perf_counter()

    def timed(self, work: Callable[[], Tensor]) -> Tensor:
        if not self._seconds:
            work()  # loading, compiling and tuning are not what is compared
            if self._on_gpu:
                torch.cuda.reset_peak_memory_stats(self._device)
        began = self._now()
        output = work()
        self._seconds.append(self._now() - began)
        self._bar.update(1)
        comfy.model_management.throw_exception_if_processing_interrupted()
        return output

    def figures(self) -> dict[str, Any]:
        peak = None
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated(self._device) - self._held_before
            peak += self.patcher.loaded_size() if self.patcher.is_dynamic() else 0  # torch does not see these weights
        return {"seconds": statistics.median(self._seconds), "peak_bytes": peak, "bytes": self.patcher.model_size()}


def _denoise(
    trial: _Trial, path: list[Tensor], model: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **unused: Any
) -> Tensor:
    """Euler steps that lay down `path`, or follow it. Left to itself, a second model would drift to another picture."""
    for step, sigma in enumerate(sigmas[:-1]):
        if step == len(path):
            path.append(x.cpu())
        x = path[step].to(x.device)
        slope = (x - trial.timed(partial(model, x, sigma.expand(len(x)), **extra_args))) / sigma
        trial.outputs.append(slope.cpu())
        x = x + slope * (sigmas[step + 1] - sigma)
    return x


def _difference(got: list[Tensor], expected: list[Tensor]) -> dict[str, float | None]:
    if any(b.shape != a.shape for a, b in zip(expected, got, strict=True)):
        raise W6A8Error("the two give outputs of different shapes", "Compare two versions of the same model")
    a, b = (torch.cat([output.flatten() for output in outputs]).double() for outputs in (expected, got))
    figures = {"error": (b - a).norm() / a.norm(), "cosine": a @ b / (a.norm() * b.norm())}
    return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN


def _compare(subjects: tuple[Any, Any], labels: list[str], run: Callable[[_Trial], None]) -> dict[str, Any]:
    bar, outputs, figures = comfy.utils.ProgressBar(2 * len(labels)), [], []
    for subject in subjects:
        run(trial := _Trial(subject, bar))
        outputs.append(trial.outputs)
        figures.append(trial.figures())
    expected, got = outputs
    cases = [{"label": label} | _difference([b], [a]) for label, a, b in zip(labels, expected, got, strict=True)]
    result: dict[str, Any] = {"kind": "compare", "source": "CLIP" if trial.patcher.is_clip else "MODEL"}
    result |= _difference(got, expected) | {"a": figures[0], "b": figures[1], "cases": cases}
    if result["error"] is None or result["cosine"] is None:
        return result | {"summary": f"{result['source']}: an output is all zero, NaN or infinite"}
    line = f"{result['source']}: B differs from A by {result['error']:.2%}, cosine {result['cosine']:.5f}"
    return result | {"summary": f"{line}, and takes {figures[1]['seconds'] / figures[0]['seconds']:.2f} of its time"}


def compare_models(a: Any, b: Any, conditioning: Any, latent: dict[str, Any], steps: int, seed: int) -> dict[str, Any]:
    if type(a.model.latent_format) is not type(b.model.latent_format):
        raise W6A8Error("the two models work on different kinds of latent", "Compare two versions of the same model")
    image = comfy.sample.fix_empty_latent_channels(a, latent["samples"], latent.get("downscale_ratio_spacial"))
    noise = comfy.sample.prepare_noise(image, seed)
    sigmas = comfy.samplers.calculate_sigmas(a.get_model_object("model_sampling"), "simple", steps)
    path: list[Tensor] = []

    def run(trial: _Trial) -> None:
        sampler = comfy.samplers.KSAMPLER(partial(_denoise, trial, path))
        comfy.sample.sample_custom(trial.subject, noise, 1.0, sampler, sigmas, conditioning, [], image, seed=seed)

    return _compare((a, b), [f"sigma {sigma:.3g}" for sigma in sigmas[:-1].tolist()], run)


def compare_clips(a: Any, b: Any, text: str) -> dict[str, Any]:
    if not (prompts := [line.strip() for line in text.splitlines() if line.strip()]):
        raise W6A8Error("there is no text to compare the encoders on", "Write one prompt a line")

    def run(trial: _Trial) -> None:
        for prompt in prompts:
            tokens = trial.subject.tokenize(prompt)
            trial.outputs.append(trial.timed(partial(trial.subject.encode_from_tokens, tokens)).cpu())

    return _compare((a, b), prompts, run)


def as_text(result: dict[str, Any]) -> str:
    def cells(name: str) -> tuple[str, ...]:
        side = result[name.lower()]
        peak = "not measured off CUDA" if side["peak_bytes"] is None else report.human_size(side["peak_bytes"])
        return name, f"{side['seconds'] * 1e3:,.1f} ms", report.human_size(side["bytes"]), peak

    header = ("", "A step" if result["source"] == "MODEL" else "A prompt", "Weights", "Peak VRAM")
    cases = [("NaN" if c["error"] is None else f"{c['error']:.2%}", printable(c["label"])) for c in result["cases"]]
    return "\n".join([result["summary"], report.columns([header, cells("A"), cells("B")]), report.columns(cases)])


class W6A8Compare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        first, second = "The reference, usually the original.", "The one to judge, usually the quantized one."
        return io.Schema(
            node_id="W6A8Compare",
            search_aliases=['benchmark models', 'quantization error', 'a/b test'],
            display_name="Compare (W6A8)",
            category=common.CATEGORY,
            description="Runs two models, or two text encoders, on the same inputs: error, cosine, time and memory.",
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
                    tooltip="For models: at how many noise levels to compare them.",
                ),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**63 - 1, control_after_generate=False, optional=True,
                    advanced=True, tooltip="For models: the seed of the noise.",
                ),
            ],
            outputs=[io.String.Output("report")],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    def execute(
        cls, model_a: Any = None, model_b: Any = None, conditioning: Any = None, latent: Any = None,
        clip_a: Any = None, clip_b: Any = None, text: str = _PROMPT, steps: int = 4, seed: int = 0,
    ) -> io.NodeOutput:  # fmt: skip
        models, clips = (sum(side is not None for side in pair) for pair in ((model_a, model_b), (clip_a, clip_b)))
        if 1 in (models, clips) or not models + clips:
            raise W6A8Error("Compare (W6A8) needs a pair", "Connect model_a and model_b, or clip_a and clip_b")
        if models and (conditioning is None or latent is None):
            raise W6A8Error("the models have nothing to run on", "Connect a conditioning and a latent")
        results = [compare_models(model_a, model_b, conditioning, latent, steps, seed)] if models else []
        results += [compare_clips(clip_a, clip_b, text)] if clips else []
        return io.NodeOutput("\n\n".join(map(as_text, results)), ui={"w6a8": results})
