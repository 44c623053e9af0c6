"""The inputs that both sides get: noise levels for diffusion models, and prompts for text encoders."""

from __future__ import annotations

from functools import partial
from typing import Any

import comfy.sample
import comfy.samplers
from torch import Tensor

from ...ops.errors import W6A8Error
from .trial import Trial


class Denoising:
    source = "MODEL"

    def __init__(self, model: Any, conditioning: Any, latent: dict[str, Any], steps: int, seed: int) -> None:
        self._conditioning, self._seed = conditioning, seed
        self._image = comfy.sample.fix_empty_latent_channels(
            model, latent["samples"], latent.get("downscale_ratio_spacial")
        )
        self._noise = comfy.sample.prepare_noise(self._image, seed)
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
            trial.subject, self._noise, 1.0, sampler, self._sigmas, self._conditioning, [], self._image, seed=self._seed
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

    def __init__(self, text: str) -> None:
        self.labels = [line.strip() for line in text.splitlines() if line.strip()]
        if not self.labels:
            raise W6A8Error("there is no text to compare the encoders on", "Write one prompt a line")

    def run(self, trial: Trial) -> None:
        for prompt in self.labels:
            tokens = trial.subject.tokenize(prompt)
            trial.outputs.append(trial.call(partial(trial.subject.encode_from_tokens, tokens)).cpu())
