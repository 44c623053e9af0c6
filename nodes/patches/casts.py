"""Spare the norms and convolutions of a quantized model the casting that ComfyUI turns on for all its layers."""

from __future__ import annotations

from typing import Any

from torch import nn

_KINDS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Conv2d)


def skip_needless_casts(model: Any) -> None:
    """One that is in the model's type already runs as it does in a dense model, which costs less CPU time.

    ComfyUI turns the cast on again for a layer that it offloads.
    """
    if not hasattr(model, "get_dtype_inference") or (dtype := model.get_dtype()) != model.get_dtype_inference():
        return
    for module in model.diffusion_model.modules():
        is_cast = isinstance(module, _KINDS) and hasattr(module, "comfy_cast_weights")
        if is_cast and all(parameter.dtype == dtype for parameter in module.parameters()):
            module.comfy_cast_weights = False
