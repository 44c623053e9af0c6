"""Inputs that are for another model. What shapes can tell is refused before anything runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ...kernels import devices
from ...kernels.log import cause
from ...ops.errors import W6A8Error
from ..host import notices

SAME_MODEL = "Compare two versions of the same model"
RIGHT_VAE = "Connect the VAE that you decode this model's pictures with, or none"
_SOUND_CHANNELS = 2


def visual(latent: Any) -> Any:
    """Of a video with sound, the video."""
    return latent.unbind()[0] if latent.is_nested else latent


def check_models(a: Any, b: Any) -> None:
    if type(a.model.latent_format) is not type(b.model.latent_format):
        raise W6A8Error("the two models work on different kinds of latent", SAME_MODEL)


def check_latent(latent: Any, model: Any) -> None:
    """`latent` is what the models would get: ComfyUI has fitted an empty one to them."""
    if not latent.is_nested and latent.shape[1] != model.get_model_object("latent_format").latent_channels:
        raise W6A8Error("the latent is for another model", "Connect the empty latent that you sample this model with")


def check_vae(vae: Any, latent: Any) -> None:
    if vae.first_stage_model is None:
        raise W6A8Error("the file on the input vae is no VAE that ComfyUI knows", RIGHT_VAE)
    if vae.output_channels == _SOUND_CHANNELS or vae.latent_dim < 2:
        raise W6A8Error("this VAE makes no pictures", RIGHT_VAE)

    _, channels, *sides = visual(latent).shape
    if vae.latent_channels != channels:
        problem = f"the VAE takes latents of {vae.latent_channels} channels, and these models make {channels}"
        raise W6A8Error(problem, RIGHT_VAE)
    if vae.latent_dim > len(sides):
        raise W6A8Error("the VAE is for another model: it takes latents with frames, and these have none", RIGHT_VAE)
    if vae.latent_dim < len(sides):  # ComfyUI decodes the first frame, and some VAEs are made for that
        notices.warn(f"the VAE seems to be for another model, so the pictures may be noise. {RIGHT_VAE}.")


@contextlib.contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """For mismatches that only a run finds. ComfyUI's models raise whatever their first wrong shape leads to."""
    try:
        yield
    except W6A8Error:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        if devices.is_out_of_memory(error):
            raise
        raise W6A8Error(f"{problem} ({cause(error)})", remedy) from error
