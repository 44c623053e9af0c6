"""Spare the layers of a quantized model the casts that change nothing, each of which costs CPU time at every step."""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy.ops
import torch
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ..host import compat
from ..layers.linear import KeptOperands, W6A8Linear

_KINDS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Conv2d)


class _Pages:
    """Under dynamic VRAM, what a cast comes down to for a weight that is still on the card."""

    @staticmethod
    def pin(layer: W6A8Linear, kept: KeptOperands, device: torch.device) -> bool:
        """Whether its pages still hold these operands. They then stay until `unpin`."""
        state = vars(layer)
        pages, signature = state.get("_v"), state.get("_v_signature")
        if pages is None or signature is None or "_prefetch" in state or kept.layer.weight.codes.device != device:
            return False
        if state.get("_v_weight") is not kept.weight or state.get("_v_bias") is not kept.bias:
            return False

        found = model_vbar.vbar_fault(pages)
        if model_vbar.vbar_signature_compare(found, signature):
            return True
        if found is not None:  # new pages, which ComfyUI's cast will fill
            model_vbar.vbar_unpin(pages)
        return False

    @staticmethod
    def unpin(layer: W6A8Linear) -> None:
        model_vbar.vbar_unpin(layer._v)


def skip_casts_of_resident_weights(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, W6A8Linear):
            module.pages = _Pages


def _is_ready(parameter: Tensor | None, x: Tensor) -> bool:
    return parameter is None or (
        type(parameter) is nn.Parameter and parameter.dtype is x.dtype and parameter.device == x.device
    )


@cache
def _with_shortcut(stock: Any) -> type:
    class Linear(stock):
        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            weight, bias = self._parameters["weight"], self._parameters["bias"]
            is_plain = not (args or kwargs or self.weight_function or self.bias_function or compat.is_paged(self))
            if not (is_plain and type(x) is Tensor and _is_ready(weight, x) and _is_ready(bias, x)):
                return super().forward(x, *args, **kwargs)
            comfy.ops.run_every_op()
            return nn.functional.linear(x, weight, bias)

    return Linear


def _always_casts(module: nn.Module) -> bool:
    """ComfyUI's mixed-precision Linear does, even where its weight is dense."""
    is_mixed = type(module).__qualname__ == compat.MixedLinear.__qualname__
    is_dense = type(module._parameters.get("weight")) is nn.Parameter and "bias" in module._parameters
    return is_mixed and is_dense and not hasattr(module, "pre_quant_scale")


def skip_needless_casts(model: Any) -> None:
    """A layer that is in the model's type runs as it does in a dense model, with no cast.

    ComfyUI turns the cast on again for a norm or a convolution that it offloads.
    """
    if not hasattr(model, "get_dtype_inference") or (dtype := model.get_dtype()) != model.get_dtype_inference():
        return
    for module in model.diffusion_model.modules():
        is_cast = isinstance(module, _KINDS) and hasattr(module, "comfy_cast_weights")
        if is_cast and all(parameter.dtype == dtype for parameter in module.parameters()):
            module.comfy_cast_weights = False
        elif _always_casts(module):
            kind: Any = type(module)
            module.__class__ = _with_shortcut(kind)
