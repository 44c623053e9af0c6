"""How a model samples, as the marker tensors that say so in a file. ComfyUI reads them for the SDXL family only."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.latent_formats
import comfy.model_base
import comfy.model_sampling
import comfy.supported_models
import torch
from torch import Tensor

from ...kernels.log import warn_once

NAMES = ("v_pred", "ztsnr", "edm_mean", "edm_std", "edm_vpred.sigma_max", "edm_vpred.sigma_min")
OBJECT_PATCHES = ("model_sampling", "latent_format")


class _Sampling(NamedTuple):
    schedule: Any  # ComfyUI's model_sampling: the sigmas, and what the network predicts
    latent_format: Any


def _markers(sampling: _Sampling) -> dict[str, Tensor]:
    schedule, latents = sampling
    if isinstance(schedule, comfy.model_sampling.EDM):  # first, as it is a V_PREDICTION too
        is_playground = isinstance(latents, comfy.latent_formats.SDXL_Playground_2_5)
        return {"edm_mean": latents.latents_mean, "edm_std": latents.latents_std} if is_playground else {}
    if not isinstance(schedule, comfy.model_sampling.V_PREDICTION):
        return {}
    if isinstance(schedule, comfy.model_sampling.ModelSamplingContinuousEDM):
        return {f"edm_vpred.{name}": getattr(schedule, name).float() for name in ("sigma_max", "sigma_min")}
    names = ("v_pred", "ztsnr") if getattr(schedule, "zsnr", False) else ("v_pred",)
    return {name: torch.empty(0) for name in names}


def _once_loaded(model: Any, markers: dict[str, Tensor]) -> _Sampling:
    """How `model` samples when it is read from a file with these markers."""
    if not isinstance(model.model_config, comfy.supported_models.SDXL):
        return _Sampling(model.model_sampling, model.latent_format)
    config = type(model.model_config)(model.model_config.unet_config)
    kind = config.model_type(markers)  # it also sets the config's sigmas and latent format
    return _Sampling(comfy.model_base.model_sampling(config, kind), config.latent_format)


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and torch.allclose(one.cpu().float(), other.cpu().float(), rtol=1e-5, atol=0)
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-5)
    return one is other


def _settings(subject: Any) -> dict[str, Any]:
    values = vars(subject) | vars(subject).get("_buffers", {})
    return {name: value for name, value in values.items() if isinstance(value, Tensor | int | float)}


def _code(subject: Any) -> list[type]:
    """Each node joins ComfyUI's classes in an empty one of its own."""
    return [kind for kind in type(subject).__mro__ if any(map(callable, vars(kind).values()))]


def _is_same(one: Any, other: Any) -> bool:
    ours, theirs = _settings(one), _settings(other)
    return _code(one) == _code(other) and all(_is_close(ours.get(name), theirs.get(name)) for name in ours | theirs)


def _predicts_alike(one: _Sampling, other: _Sampling) -> bool:
    denoisers = [type(sampling.schedule).calculate_denoised for sampling in (one, other)]
    return denoisers[0] is denoisers[1] and _is_same(one.latent_format, other.latent_format)


def _difference(running: _Sampling, loaded: _Sampling) -> str:
    if not _predicts_alike(running, loaded):
        return "type of prediction"
    shift = getattr(running.schedule, "shift", None)
    if shift is not None and not _is_close(shift, getattr(loaded.schedule, "shift", None)):
        return f"shift of {shift:.3g}"
    return "" if _is_same(running.schedule, loaded.schedule) else "noise schedule"


def put_into(tensors: Mapping[str, Tensor], patcher: Any) -> dict[str, Tensor]:
    """`tensors` with the markers of how `patcher` samples, and no others. It must be unloaded."""
    model = patcher.model
    running = _Sampling(*map(patcher.get_model_object, OBJECT_PATCHES))
    markers = _markers(running)
    if not _predicts_alike(running, _once_loaded(model, markers)):  # so that the same node gives the same again
        markers = _markers(_Sampling(model.model_sampling, model.latent_format))
    if lost := _difference(running, _once_loaded(model, markers)):
        warn_once(f"no file of this model can hold its {lost}. Put the same ModelSampling node after the loader.")
    return {name: tensor for name, tensor in tensors.items() if name not in NAMES} | markers
