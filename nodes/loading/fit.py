"""Fitting a card inside ComfyUI: this card's memory, and ComfyUI's own estimate of a model's working memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.model_detection
import comfy.model_management
import torch

from ...ops.errors import W6A8Error
from ...ops.formats import AUTO
from ...ops.planning import card_fit, working_memory
from ...ops.planning.card_fit import Room
from ...ops.planning.options import Options
from ...ops.planning.planner import make_plan
from ...ops.planning.working_memory import Need
from ...ops.reports import card_report
from ...ops.sizes import OutputSize, is_auto, parse_budget, parse_output_size
from ...ops.sources.base import Source
from ..host import compat, notices, stand_ins
from ..patch_switches import is_on
from ..patches.fused_blocks.families import FUSED
from .model_source import model_source
from .shared_budget import outside_plans

Fitted = tuple[Options, list[str]]  # with their budget, and the lines for the node

_NO_PICTURE = Need("a sound or a shape (a guess)", 2_000_000_000)
_PACKED_LATENTS = ("LTXAV", "MiniMaxH3AV")  # samplers give these models picture and sound as one row of numbers


def card_memory(device: torch.device) -> int | None:
    return None if device.type == "cpu" else int(comfy.model_management.get_total_memory(device))


def room_on(device: torch.device, need: Need) -> Room | None:
    memory = card_memory(device)
    return None if memory is None else Room(memory, need, int(comfy.model_management.extra_reserved_memory()))


def _fused_share(model: Any) -> float:
    """By which `fuse_blocks` lowers ComfyUI's estimate."""
    kinds = {f"{type(module).__module__}.{type(module).__name__}" for module in model.diffusion_model.modules()}
    shares = [row.memory_share for kind, row in FUSED.items() if kind in kinds]
    return max(shares) if shares and is_on("fused_blocks") and is_on("written_blocks") else 1.0


def need_of(model: Any, size: OutputSize) -> Need:
    """Of one of ComfyUI's models, for one pass. Where two do not fit, it runs the positive and negative in turn."""
    latent = model.latent_format
    if latent.latent_dimensions == 1:
        return _NO_PICTURE
    extent = working_memory.latent_extent(size, latent.spacial_downscale_ratio, latent.temporal_downscale_ratio)
    shape = [1, latent.latent_channels, *extent]
    if any(kind.__name__ in _PACKED_LATENTS for kind in type(latent).__mro__):
        shape = [1, 1, math.prod(shape)]
    lowered = model.memory_usage_factor / model.model_config.memory_usage_factor  # if its blocks are fused already
    return Need(str(size), round(model.memory_required(shape) / lowered), _fused_share(model))


def size_of(model: Any, latent: Any) -> OutputSize | None:
    """Of the picture or video that a LATENT becomes. None for anything else."""
    samples = latent.get("samples") if isinstance(latent, dict) else None
    if samples is None or not hasattr(model, "latent_format"):
        return None
    shape = (samples.unbind()[0] if samples.is_nested else samples).shape
    if len(shape) < 4:
        return None
    pixels, frames = model.latent_format.spacial_downscale_ratio, model.latent_format.temporal_downscale_ratio
    return OutputSize(shape[-1] * pixels, shape[-2] * pixels, (shape[2] - 1) * frames + 1 if len(shape) > 4 else 1)


def need_of_loaded(patcher: Any, source: Source, size: OutputSize | None) -> Need:
    if patcher.is_clip:
        return working_memory.TEXT_ENCODER
    return need_of(patcher.model, size or working_memory.usual_size(source))


def need_of_file(source: Source, size: OutputSize | None) -> Need:
    """Of a diffusion model or a checkpoint."""
    state = stand_ins.state_of(source)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    prefix = prefix if any(name.startswith(prefix) for name in state) else ""
    # A model that ComfyUI cannot build without weights still has a row in the table, or gets its stated guess.
    with contextlib.suppress(RuntimeError, AttributeError):
        if config := comfy.model_detection.model_config_from_unet(state, prefix, metadata=source.metadata):
            config.custom_operations = stand_ins.Operations
            config.set_inference_dtype(torch.bfloat16, None)
            model = config.get_model(state, prefix, device=stand_ins.META)
            return need_of(model, size or working_memory.usual_size(source))
    return working_memory.estimate(source, size)


def room_for_file(source: Source, output_size: str) -> Room | None:
    device = comfy.model_management.get_torch_device()
    return room_on(device, need_of_file(source, parse_output_size(output_size))) if card_memory(device) else None


def _auto(sources: Sequence[Source], options: Options, need: Callable[[], Need], overhead: int = 0) -> Fitted:
    device = comfy.model_management.get_torch_device()
    if card_memory(device) is None:
        notices.warn("there is no GPU in use, so the budget auto has no card to fit, and is left out.")
        return options, []
    room = room_on(device, need())
    assert room
    fit = card_fit.choose(sources, options, room, overhead)
    if not fit.fits:
        notices.warn(card_report.about_misfit(fit))
    return replace(options, budget=fit.budget), [card_report.about_room(room)]


def _stated(options: Options, budget: str, size: OutputSize | None) -> Fitted:
    if size:
        notices.warn("output_size changes nothing here. Set budget to auto to fit the model to it.")
    return replace(options, budget=parse_budget(budget) if budget.strip() else None), []


def for_model_file(source: Source, options: Options, budget: str, output_size: str) -> Fitted:
    """`budget` and `output_size` are as the user typed them."""
    size = parse_output_size(output_size)
    if not is_auto(budget):
        is_fitted = options.format == AUTO and not budget.strip()  # by `loader_auto`
        return _stated(options, budget, None if is_fitted else size)
    return _auto([source], options, partial(need_of_file, source, size))


def for_text_encoder_files(sources: Sequence[Source], options: Options, budget: str) -> Fitted:
    if not is_auto(budget):
        return _stated(options, budget, None)
    return _auto(sources, options, lambda: working_memory.TEXT_ENCODER)


def for_loaded(subject: Any, options: Options, budget: str = "", output_size: str = "") -> Fitted:
    """For a MODEL or a CLIP."""
    size, patcher, sources = parse_output_size(output_size), compat.patcher_of(subject), {}
    if not is_auto(budget):
        return _stated(options, budget, size)
    compat.unload(patcher)
    for prefix, network in compat.networks(patcher):
        with contextlib.suppress(W6A8Error):  # `keep` may cover one of several encoders
            make_plan(source := model_source(patcher, prefix, network, options.format), options)
            sources[prefix] = source
    if not sources:  # the caller says why
        return options, []
    need = partial(need_of_loaded, patcher, next(iter(sources.values())), size)
    return _auto(list(sources.values()), options, need, outside_plans(subject, sources))
