"""The inputs that both sides get: noise levels for diffusion models, and prompts for text encoders."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import torch
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.reports.comparison import Side
from ..host import compat


class Trial:
    """One model's outputs, times and memory, with the card to itself."""

    def __init__(self, subject: Any, bar: Any, timed: bool = True) -> None:
        self.subject, self.patcher = subject, compat.patcher_of(subject)
        self.outputs: list[Tensor] = []
        self._bar, self._timed = bar, timed
        self._seconds: list[float] = []
        self._device = self.patcher.load_device
        self._on_gpu = self._device.type == "cuda"
        comfy.model_management.unload_all_models()
        self._held_before = torch.cuda.memory_allocated(self._device) if self._on_gpu else 0

    def _now(self) -> float:
        comfy.model_management.synchronize()
        return time.perf_counter()

    def call(self, work: Callable[[], Tensor]) -> Tensor:
        if self._timed and not self._seconds:
            work()  # loading, compiling and tuning are not what is compared
            if self._on_gpu:
                torch.cuda.reset_peak_memory_stats(self._device)
        began = self._now()
        output = work()
        self._seconds.append(self._now() - began)
        self._bar.update(1)
        comfy.model_management.throw_exception_if_processing_interrupted()
        return output

    def figures(self, name: str) -> Side:
        peak = None
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated(self._device) - self._held_before
            peak += self.patcher.loaded_size() if self.patcher.is_dynamic() else 0  # torch does not see these weights
        return Side(name, statistics.median(self._seconds), peak, self.patcher.model_size())


class Denoising:
    source = "MODEL"
    inputs = "this conditioning and latent"
    remedy = "Connect the prompt and the empty latent that you sample this model with"

    def __init__(self, model: Any, conditioning: Any, latent: dict[str, Any], steps: int, seed: int) -> None:
        self._conditioning, self._seed = conditioning, seed
        self.latent = comfy.sample.fix_empty_latent_channels(
            model, latent["samples"], latent.get("downscale_ratio_spacial"), latent.get("downscale_ratio_temporal")
        )
        self._noise = comfy.sample.prepare_noise(self.latent, seed)
        self._sigmas = comfy.samplers.calculate_sigmas(model.get_model_object("model_sampling"), "simple", steps)
        self._path: list[Tensor] = []  # the latent of the first model at each step
        self.first_latent: Any = None  # and where it ended
        self.labels = [f"sigma {sigma:.3g}" for sigma in self._sigmas[:-1].tolist()]

    def run(self, trial: Trial) -> None:
        """Later models are held to the path of the first. Left to itself, each would drift to another picture."""
        latent = self._sample(trial, self._path)
        if self.first_latent is None:
            self.first_latent = latent

    def run_freely(self, trial: Trial) -> Any:
        """The latent that this model makes of the same noise."""
        return self._sample(trial, [])

    def _sample(self, trial: Trial, path: list[Tensor]) -> Any:
        sampler = comfy.samplers.KSAMPLER(partial(_euler, trial, path))
        return comfy.sample.sample_custom(
            trial.subject, self._noise, 1.0, sampler, self._sigmas, self._conditioning, [], self.latent, seed=self._seed
        )


def _euler(
    trial: Trial, path: list[Tensor], model: Any, x: Tensor, sigmas: Tensor, extra_args: Any, **unused: Any
) -> Tensor:
    """Euler steps that lay down `path`, or follow it."""
    for step, sigma in enumerate(sigmas[:-1]):
        if step == len(path):
            path.append(x.cpu())
        x = path[step].to(x.device)
        slope = (x - trial.call(partial(model, x, sigma.expand(len(x)), **extra_args))) / sigma
        trial.outputs.append(slope.cpu())
        x = x + slope * (sigmas[step + 1] - sigma)
    return x


class Encoding:
    source = "CLIP"
    inputs = "this text"
    remedy = "Check the files and the type in its loader"

    def __init__(self, text: str) -> None:
        self.labels = [line.strip() for line in text.splitlines() if line.strip()]
        if not self.labels:
            raise W6A8Error("there is no text to compare the encoders on", "Write one prompt a line")

    def run(self, trial: Trial) -> None:
        for prompt in self.labels:
            tokens = trial.subject.tokenize(prompt)
            trial.outputs.append(trial.call(partial(trial.subject.encode_from_tokens, tokens)).cpu())
