"""Run the pack's own prompts through a text encoder or a diffusion model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import comfy.model_management
import comfy.utils
from torch import Tensor

from ...ops.calibration.prompts import CALIBRATION, HELD_BACK
from ..compare.tasks import Denoising, Encoding, Trial

# Some encoders pad every prompt to 512 tokens, and the padding would drown the words. Others' padding is read.
_PADDED_EVERY = 16
_FEWEST_PICTURES, _MOST_PICTURES, _HELD_BACK_PICTURES = 8, 24, 2


class PromptRuns(Protocol):
    def record(self, subject: Any, has_enough: Callable[[], bool]) -> int:
        """Run the calibration prompts. Returns how many."""

    def held_back(self, subject: Any) -> list[Tensor]:
        """Its outputs for prompts that `record` never runs. The original must be asked first."""


def _trial(subject: Any, calls: int) -> Trial:
    """It moves the progress bar and looks for Cancel at every call."""
    return Trial(subject, comfy.utils.ProgressBar(calls), timed=False)


def _without_padding(clip: Any) -> Any:
    twin = clip.clone()
    for tokenizer in vars(clip.tokenizer).values():
        if hasattr(tokenizer, "embedding_key"):
            twin.set_tokenizer_option(f"{tokenizer.embedding_key}_min_length", 1)
    return twin


class EncoderRuns:
    def record(self, subject: Any, has_enough: Callable[[], bool]) -> int:
        bare, bar = _without_padding(subject), comfy.utils.ProgressBar(len(CALIBRATION))
        for index, prompt in enumerate(CALIBRATION):
            comfy.model_management.throw_exception_if_processing_interrupted()
            subject.encode_from_tokens((bare if index % _PADDED_EVERY else subject).tokenize(prompt))
            bar.update(1)
        return len(CALIBRATION)

    def held_back(self, subject: Any) -> list[Tensor]:
        Encoding("\n".join(HELD_BACK)).run(trial := _trial(subject, len(HELD_BACK)))
        return trial.outputs


class SamplerRuns:
    """Euler steps at CFG 1. On the held-back prompts, every model is asked about the original's latents."""

    def __init__(self, clip: Any, latent: dict[str, Any], steps: int) -> None:
        self._clip, self._latent, self._steps = clip, latent, steps
        self._checks: list[Denoising] = []

    def _pictures(self, model: Any, prompts: Sequence[str], first_seed: int) -> list[Denoising]:
        """All are encoded before any is sampled, so that the two models change places only once."""
        pictures = []
        for seed, prompt in enumerate(prompts, first_seed):
            comfy.model_management.throw_exception_if_processing_interrupted()
            conditioning = self._clip.encode_from_tokens_scheduled(self._clip.tokenize(prompt))
            pictures.append(Denoising(model, conditioning, self._latent, self._steps, seed))
        return pictures

    def record(self, subject: Any, has_enough: Callable[[], bool]) -> int:
        pictures = self._pictures(subject, CALIBRATION[:_MOST_PICTURES], first_seed=0)
        trial = _trial(subject, len(pictures) * self._steps)
        for count, picture in enumerate(pictures, 1):
            picture.run_freely(trial)
            trial.outputs.clear()
            if count >= _FEWEST_PICTURES and has_enough():
                return count
        return len(pictures)

    def held_back(self, subject: Any) -> list[Tensor]:
        if not self._checks:
            self._checks = self._pictures(subject, HELD_BACK[:_HELD_BACK_PICTURES], first_seed=_MOST_PICTURES)
        trial = _trial(subject, len(self._checks) * self._steps)
        for picture in self._checks:
            picture.run(trial)
        return trial.outputs
