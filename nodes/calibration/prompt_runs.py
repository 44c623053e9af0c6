"""Run a text encoder or a diffusion model on inputs that the pack supplies: its own prompts, or made-up ones."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import comfy.model_management
import comfy.model_prefetch
from torch import Tensor

from ...kernels.devices import is_out_of_memory
from ...ops.calibration.prompts import CALIBRATION, HELD_BACK
from ...ops.calibration.sensitivity import Run
from ...ops.errors import W6A8Error
from ..compare.tasks import Denoising, Encoding, Trial
from ..host import compat
from ..host.progress import Stretch
from . import made_up_inputs
from .made_up_inputs import PromptShape

# Some encoders pad every prompt to 512 tokens, and the padding would drown the words. Others' padding is read.
_PADDED_EVERY = 16
_FEWEST_PICTURES, _MOST_PICTURES, _HELD_BACK_PICTURES = 8, 24, 2
_SHORT_PASSES = 3
_SHORT_RUN_SEED = 1  # its made-up prompt is not empty, or the layers that read the text would seem to cost nothing
_COMPOSERS = re.compile("ace15|music|yue")  # the modules of encoders that write a whole song for each prompt


class _MadeUp(NamedTuple):
    side: int  # of the picture, in pixels
    tokens: int
    strength: float  # of the noise that stands for a prompt

    def picture(self, model: Any, shape: PromptShape, steps: int, seed: int) -> Denoising:
        conditioning = shape.conditioning(self.tokens, self.strength, seed)
        return Denoising(model, conditioning, made_up_inputs.empty_latent(model, self.side), steps, seed)


# They are taken in turn. Nothing tells the size that the model was trained at, or the length of the user's prompts.
_MADE_UP = (_MadeUp(256, 16, 0.0), _MadeUp(256, 16, 1.0), _MadeUp(512, 16, 0.0), _MadeUp(512, 256, 1.0))
_MADE_UP_STEPS = 4


class CannotRunError(W6A8Error):
    """The model fails on these inputs, so nothing can be recorded."""


@contextlib.contextmanager
def failing_as(problem: str) -> Iterator[None]:
    try:
        yield
    except CannotRunError:
        raise
    except Exception as error:  # a model raises anything on inputs that are not its own. Cancel is no Exception
        comfy.model_prefetch.cleanup_prefetch_queues()
        reason = str(error).partition("\n")[0]
        remedy = "Check that the inputs are those that you generate with"
        raise CannotRunError(f"{problem} ({type(error).__name__}: {reason:.200})", remedy) from error


class PromptRuns(Protocol):
    noun: str  # for what it runs

    def record(self, subject: Any, has_enough: Callable[[], bool], progress: Stretch) -> int:
        """Run the calibration prompts. Returns how many."""

    def held_back(self, subject: Any, progress: Stretch) -> list[Tensor]:
        """Its outputs for prompts that `record` never runs. The original must be asked first."""

    def short_run(self, subject: Any) -> Run:
        """A few passes that can be repeated exactly."""


def _trial(subject: Any, progress: Stretch, calls: int) -> Trial:
    """It moves the progress bar and looks for Cancel at every call."""
    return Trial(subject, progress.steps(calls), timed=False)


def why_no_prompts(clip: Any) -> str:
    """Empty where the built-in prompts suit it."""
    is_composer = _COMPOSERS.search(type(clip.tokenizer).__module__)
    return "the built-in prompts are for pictures, and this encoder is for music" if is_composer else ""


def _without_padding(clip: Any) -> Any:
    twin = clip.clone()
    for tokenizer in vars(clip.tokenizer).values():
        if hasattr(tokenizer, "embedding_key"):
            twin.set_tokenizer_option(f"{tokenizer.embedding_key}_min_length", 1)
    return twin


class EncoderRuns:
    noun = "built-in prompt"

    def record(self, subject: Any, has_enough: Callable[[], bool], progress: Stretch) -> int:
        bare = _without_padding(subject)
        for index, prompt in enumerate(CALIBRATION):
            progress(index, len(CALIBRATION))
            subject.encode_from_tokens((bare if index % _PADDED_EVERY else subject).tokenize(prompt))
        return len(CALIBRATION)

    def held_back(self, subject: Any, progress: Stretch) -> list[Tensor]:
        Encoding("\n".join(HELD_BACK)).run(trial := _trial(subject, progress, len(HELD_BACK)))
        return trial.outputs

    def short_run(self, subject: Any) -> Run:
        prompts = list(map(_without_padding(subject).tokenize, CALIBRATION[:_SHORT_PASSES]))

        def run() -> list[Tensor]:
            # Of some encoders, such as Flux's CLIP-L, only the pooled output is used.
            outputs = (part for tokens in prompts for part in subject.encode_from_tokens(tokens, return_pooled=True))
            return [part for part in outputs if part is not None and part.any()]

        return run


class _PictureRuns:
    """Euler steps at CFG 1. On the held-back prompts, every model is asked about the original's latents."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._checks: list[Denoising] = []

    def _pictures(self, model: Any, seeds: Sequence[int], steps: int) -> list[Denoising]:
        """Each seed has a prompt of its own. From `_MOST_PICTURES` on, they are held back."""
        raise NotImplementedError

    def record(self, subject: Any, has_enough: Callable[[], bool], progress: Stretch) -> int:
        pictures = self._pictures(subject, range(_MOST_PICTURES), self._steps)
        usual, further = progress.split(4, 1)
        trial = _trial(subject, usual, _FEWEST_PICTURES * self._steps)
        for count, picture in enumerate(pictures, 1):
            picture.run_freely(trial)
            trial.outputs.clear()
            if count >= _FEWEST_PICTURES:
                if has_enough():
                    return count
                further(count - _FEWEST_PICTURES, _MOST_PICTURES - _FEWEST_PICTURES)
        return len(pictures)

    def held_back(self, subject: Any, progress: Stretch) -> list[Tensor]:
        if not self._checks:
            seeds = range(_MOST_PICTURES, _MOST_PICTURES + _HELD_BACK_PICTURES)
            self._checks = self._pictures(subject, seeds, self._steps)
        trial = _trial(subject, progress, len(self._checks) * self._steps)
        for picture in self._checks:
            picture.run(trial)
        return trial.outputs

    def short_run(self, subject: Any) -> Run:
        (picture,) = self._pictures(subject, [_SHORT_RUN_SEED], _SHORT_PASSES)
        trial = _trial(subject, Stretch.hidden(), _SHORT_PASSES)

        def run() -> list[Tensor]:
            trial.outputs = []
            picture.run(trial)
            return trial.outputs

        return run


class SamplerRuns(_PictureRuns):
    """On the built-in prompts, with the user's text encoder and latent."""

    noun = "built-in prompt"

    def __init__(self, clip: Any, latent: dict[str, Any], steps: int) -> None:
        super().__init__(steps)
        self._clip, self._latent = clip, latent

    def _pictures(self, model: Any, seeds: Sequence[int], steps: int) -> list[Denoising]:
        """All are encoded before any is sampled, so that the two models change places only once."""
        prompts, pictures = (*CALIBRATION[:_MOST_PICTURES], *HELD_BACK), []
        for seed in seeds:
            comfy.model_management.throw_exception_if_processing_interrupted()
            conditioning = self._clip.encode_from_tokens_scheduled(self._clip.tokenize(prompts[seed]))
            pictures.append(Denoising(model, conditioning, self._latent, steps, seed))
        return pictures


class MadeUpRuns(_PictureRuns):
    """With nothing but the model. Empty prompts alone would show the layers that read the text one token, for ever."""

    noun = "made-up prompt"

    def __init__(self, shape: PromptShape | None = None) -> None:
        """Without `shape`, `held_back` must come first and find it: the failed tries must not be recorded."""
        super().__init__(_MADE_UP_STEPS)
        self._shape = shape

    def _pictures(self, model: Any, seeds: Sequence[int], steps: int) -> list[Denoising]:
        self._shape = self._shape or _prompt_shape(model)
        return [_MADE_UP[seed % len(_MADE_UP)].picture(model, self._shape, steps, seed) for seed in seeds]


def _prompt_shape(model: Any) -> PromptShape:
    """The first with which a step runs. A wrong one fails within the first layers."""
    trial, first_failure = _trial(model, Stretch.hidden(), 1), ""
    for shape in made_up_inputs.prompt_shapes(model):
        try:
            with failing_as("it cannot be run without more inputs than a prompt"):
                _MADE_UP[0].picture(model, shape, steps=1, seed=0).run_freely(trial)
        except CannotRunError as error:
            if isinstance(error.__cause__, RuntimeError) and is_out_of_memory(error.__cause__):
                raise error.__cause__ from None
            first_failure = first_failure or error.problem
        else:
            return shape
    remedy = "Record your own workflow with Calibrate (W6A8) instead"
    raise CannotRunError(first_failure or "it does not tell what prompt it takes", remedy)


def runs_for(subject: Any) -> PromptRuns:
    """Those that need nothing but this MODEL or CLIP."""
    if not compat.patcher_of(subject).is_clip:
        return MadeUpRuns(_prompt_shape(subject))
    if why_not := why_no_prompts(subject):
        raise CannotRunError(why_not, "Record your own workflow with Calibrate (W6A8) instead")
    return EncoderRuns()
