"""Refuse a file that is in the wrong loader, or that ComfyUI will not recognise, before any weight is read.

ComfyUI is asked first, so a newer one may know models that the pack does not. The file's kind only words the refusal.
"""

from __future__ import annotations

from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.sd
import torch

from ...ops.errors import REDOWNLOAD, W6A8Error
from ...ops.sources.base import Source
from ...ops.sources.model_kinds import ModelKind, model_kind
from ..host import stand_ins

_VAES = (ModelKind.TRANSFORMER_VAE, ModelKind.CONVOLUTIONAL_VAE)


def _network(source: Source) -> stand_ins.State:
    """The part of the file in which ComfyUI looks for a diffusion model."""
    state = stand_ins.state_of(source)
    prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)} or state


def model_config(source: Source) -> Any:
    """ComfyUI's description of the diffusion model in the file, or None. It raises if that lacks a tensor."""
    state, detection = _network(source), comfy.model_detection
    if config := detection.model_config_from_unet(state, "", metadata=source.metadata):
        return config
    if (renamed := detection.convert_diffusers_mmdit(stand_ins.on_meta(state), "")) is not None:
        return detection.model_config_from_unet(stand_ins.zeros_like(renamed), "")
    return detection.model_config_from_diffusers_unet(state)


def holds_diffusion_model(source: Source) -> bool:
    try:
        return model_config(source) is not None
    except Exception:  # another kind of file may share a name or two with a model
        return False


def _holds_vae(source: Source) -> bool:
    state = stand_ins.on_meta(stand_ins.state_of(source))
    try:
        with stand_ins.META:
            vae = comfy.sd.VAE(sd=state, metadata=source.metadata, device=torch.device("cpu"))
    except Exception:  # it has begun to build one, so the real load decides, with the real error
        return True
    return vae.first_stage_model is not None


def _wrong_loader(source: Source, kind: ModelKind, wanted: str) -> W6A8Error:
    return W6A8Error(f"this is {kind.noun}, not {wanted}", f"Load it with {kind.loader}", file=source.name)


def unrecognised(file: object, what: str = "model") -> W6A8Error:
    remedy = "Update ComfyUI, or use the loader for its kind"
    return W6A8Error(f"ComfyUI does not recognise this {what}", remedy, file=file)


def require_diffusion_model(source: Source) -> torch.dtype:
    """Alone or in a checkpoint: both of ComfyUI's loaders take either. Returns the dtype that it will likely run in."""
    kind, lacking = model_kind(source), None
    try:
        if (config := model_config(source)) is not None:
            device = comfy.model_management.get_torch_device()
            return comfy.model_management.unet_manual_cast(None, device, config.supported_inference_dtypes)
    except KeyError as error:
        lacking = error.args[0]
    except Exception:  # ComfyUI needs more than shapes here, so the real load decides
        if kind in (ModelKind.MODEL, ModelKind.CHECKPOINT):
            return torch.bfloat16

    if kind not in (ModelKind.MODEL, ModelKind.CHECKPOINT):
        raise _wrong_loader(source, kind, "a diffusion model")
    if lacking:
        raise W6A8Error(f"it lacks {lacking}, which ComfyUI reads to recognise it", REDOWNLOAD, file=source.name)
    raise unrecognised(source.name)


def require_text_encoder(source: Source) -> None:
    """`text_encoder_check` then decides whether it fits the type."""
    kind = model_kind(source)
    if kind is not ModelKind.TEXT_ENCODER and (kind is not ModelKind.MODEL or holds_diffusion_model(source)):
        raise _wrong_loader(source, kind, "a text encoder")


def require_vae(source: Source) -> None:
    kind = model_kind(source)
    if kind in (*_VAES, ModelKind.MODEL) and _holds_vae(source):
        return
    if kind in _VAES or (kind is ModelKind.MODEL and not holds_diffusion_model(source)):
        raise unrecognised(source.name, "VAE")
    raise _wrong_loader(source, kind, "a VAE")
