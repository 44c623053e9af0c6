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
_SHORT_SEED = _MOST_PICTURES + 5  # neither recorded nor held back: on a recorded picture, GPTQ looks better than it is
_COMPOSERS = re.compile("ace15|music|yue")  # the modules of encoders that write a whole song for each prompt


class _MadeUp(NamedTuple):
    side: int  # of the picture, in pixels
    tokens: int
    steps: int
    strength: float = 0.0  # of the noise that stands for a prompt's tokens
    pooled_strength: float = 0.0  # and for its pooled vector. CLIP's is of unit size

    def picture(self, model: Any, shape: PromptShape, seed: int) -> Denoising:
        conditioning = shape.conditioning(self.tokens, self.strength, self.pooled_strength, seed)
        return Denoising(model, conditioning, made_up_inputs.empty_latent(model, self.side), self.steps, seed)


# Encoders' outputs differ in size, and T5's are small. Too weak a noise is only an empty prompt; too strong overflows.
_WEAK = 0.25
# Nothing tells the size that a model was trained at. With fewer steps, it would never see a nearly finished picture.
_MADE_UP = (
    _MadeUp(side=256, tokens=16, steps=12),
    _MadeUp(side=256, tokens=16, steps=12, strength=_WEAK, pooled_strength=1.0),
    _MadeUp(side=512, tokens=16, steps=12),
    _MadeUp(side=512, tokens=16, steps=12, strength=_WEAK, pooled_strength=1.0),
)
# It follows those, until the layers that read only the text have enough rows.
_MORE_TEXT = _MadeUp(side=256, tokens=128, steps=2, strength=_WEAK, pooled_strength=1.0)
# On an empty prompt, the layers that read the text would seem to cost nothing. A random pooled vector would steer
# every block to where the model was never trained, and there small errors grow as they do on no real prompt.
_SHORT = _MadeUp(side=256, tokens=16, steps=_SHORT_PASSES, strength=1.0)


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
    unseen: float  # the energy that real inputs are taken to have in directions that these lack, over that of these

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
    unseen = 0.0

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


def _steps_of(pictures: Sequence[Denoising]) -> int:
    return sum(len(picture.labels) for picture in pictures)


class _PictureRuns:
    """Euler steps at CFG 1. On the held-back prompts, every model is asked about the original's latents."""

    _checks: Sequence[Denoising] = ()

    def _to_record(self, model: Any) -> tuple[list[Denoising], list[Denoising]]:
        """Those that always run, and those that follow while a layer lacks rows."""
        raise NotImplementedError

    def _to_hold_back(self, model: Any) -> list[Denoising]:
        raise NotImplementedError

    def _short(self, model: Any) -> Denoising:
        raise NotImplementedError

    def record(self, subject: Any, has_enough: Callable[[], bool], progress: Stretch) -> int:
        (first, further), (usual, extra) = self._to_record(subject), progress.split(4, 1)
        trial = _trial(subject, usual, _steps_of(first))
        for count, picture in enumerate([*first, *further], 1):
            picture.run_freely(trial)
            trial.outputs.clear()
            if count >= len(first):
                if has_enough():
                    break
                extra(count - len(first), len(further))
        return count

    def held_back(self, subject: Any, progress: Stretch) -> list[Tensor]:
        self._checks = self._checks or self._to_hold_back(subject)
        trial = _trial(subject, progress, _steps_of(self._checks))
        for picture in self._checks:
            picture.run(trial)
        return trial.outputs

    def short_run(self, subject: Any) -> Run:
        picture, trial = self._short(subject), _trial(subject, Stretch.hidden(), _SHORT_PASSES)

        def run() -> list[Tensor]:
            trial.outputs = []
            picture.run(trial)
            return trial.outputs

        return run


class SamplerRuns(_PictureRuns):
    """On the built-in prompts, with the user's text encoder and latent."""

    noun = "built-in prompt"
    unseen = 0.0

    def __init__(self, clip: Any, latent: dict[str, Any], steps: int) -> None:
        self._clip, self._latent, self._steps = clip, latent, steps

    def _pictures(self, model: Any, prompts: Sequence[str], steps: int, first_seed: int = 0) -> list[Denoising]:
        """All are encoded before any is sampled, so that the two models change places only once."""
        pictures = []
        for seed, prompt in enumerate(prompts, first_seed):
            comfy.model_management.throw_exception_if_processing_interrupted()
            conditioning = self._clip.encode_from_tokens_scheduled(self._clip.tokenize(prompt))
            pictures.append(Denoising(model, conditioning, self._latent, steps, seed))
        return pictures

    def _to_record(self, model: Any) -> tuple[list[Denoising], list[Denoising]]:
        pictures = self._pictures(model, CALIBRATION[:_MOST_PICTURES], self._steps)
        return pictures[:_FEWEST_PICTURES], pictures[_FEWEST_PICTURES:]

    def _to_hold_back(self, model: Any) -> list[Denoising]:
        return self._pictures(model, HELD_BACK[:_HELD_BACK_PICTURES], self._steps, first_seed=_MOST_PICTURES)

    def _short(self, model: Any) -> Denoising:
        return self._pictures(model, [CALIBRATION[_SHORT_SEED]], _SHORT_PASSES, _SHORT_SEED)[0]


class MadeUpRuns(_PictureRuns):
    """With nothing but the model. Empty prompts alone would show the layers that read the text a single token."""

    noun = "made-up prompt"
    unseen = 0.2

    def __init__(self, shape: PromptShape | None = None) -> None:
        """Without `shape`, `held_back` must come first and find it: the failed tries must not be recorded."""
        self._shape = shape

    def _pictures(self, model: Any, kinds: Sequence[_MadeUp], first_seed: int = 0) -> list[Denoising]:
        self._shape = self._shape or _prompt_shape(model)
        return [kind.picture(model, self._shape, seed) for seed, kind in enumerate(kinds, first_seed)]

    def _to_record(self, model: Any) -> tuple[list[Denoising], list[Denoising]]:
        further = [_MORE_TEXT] * (_MOST_PICTURES - len(_MADE_UP))
        return self._pictures(model, _MADE_UP), self._pictures(model, further, first_seed=len(_MADE_UP))

    def _to_hold_back(self, model: Any) -> list[Denoising]:
        return self._pictures(model, _MADE_UP[:_HELD_BACK_PICTURES], first_seed=_MOST_PICTURES)

    def _short(self, model: Any) -> Denoising:
        return self._pictures(model, [_SHORT], _SHORT_SEED)[0]


def _prompt_shape(model: Any) -> PromptShape:
    """The first with which a step runs. A wrong one fails within the first layers."""
    trial, first_failure = _trial(model, Stretch.hidden(), 1), ""
    for shape in made_up_inputs.prompt_shapes(model):
        try:
            with failing_as("it cannot be run without more inputs than a prompt"):
                _MADE_UP[0]._replace(steps=1).picture(model, shape, seed=0).run_freely(trial)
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
