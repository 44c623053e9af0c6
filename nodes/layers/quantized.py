"""The layers of a model that hold a quantized matrix, in any format, as its patches see them."""

from __future__ import annotations

from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ..lora.merge import PLAIN, Storage
from .embedding import is_table
from .experts import is_experts
from .linear import W6A8Linear
from .patched_weight import PatchedWeight


def tracked_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the key of their weight. Each is given a `patched`, as the pack's Linear has."""
    layers = {}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if isinstance(weight, QuantizedTensor) and weight.dim() == 2:
            vars(module).setdefault("patched", PatchedWeight())
            layers[f"{name}.weight"] = module
    return layers


def storage_of(layer: Any) -> Storage:
    if isinstance(layer, W6A8Linear):
        return PLAIN
    if is_experts(layer):
        return Storage(experts=layer.num_experts, why_merged="a bank of experts")
    if is_table(layer):
        return Storage(why_merged="an embedding")
    return Storage(smoothing=getattr(layer, "pre_quant_scale", None), why_merged="another format")
