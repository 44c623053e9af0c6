"""The kinds of layer that the pack runs, and finding them in a model. A kind is one row."""

from __future__ import annotations

import math
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...ops.formats import MARKER, from_marker, parse_marker
from ...ops.layer_kinds import is_bank
from ...ops.sources.base import group_by_layer
from ...ops.tensor import layout
from ..host import compat
from ..lora.merge import PLAIN, Storage
from .base import PackedLayer, is_marked_full_precision
from .embedding import W6A8Embedding, is_table
from .experts import W6A8Experts, flattened, is_experts
from .linear import PatchedWeight, W6A8Linear

KINDS: tuple[type[PackedLayer], ...] = (W6A8Linear, W6A8Experts, W6A8Embedding)
# Of a model's quantized weights. Up to this share, Linears in other formats are the ones that a conversion kept as they
# were stored, and can afford 16 bits while a LoRA is on them.
_FEW = 0.2


def kind_of(module: nn.Module) -> type[PackedLayer] | None:
    """The class that runs `module` on the pack's kernels, whether it is the pack's already or a stock loader's."""
    return next((kind for kind in KINDS if kind.replaces(module)), None)


def dense_shape(module: Any) -> tuple[int, ...] | None:
    """The shape that the weight of a Linear, a bank or a table has in a dense file. Other modules have none."""
    if getattr(module, "weight", None) is None:
        return None
    if is_experts(module):
        return module.num_experts, module.out_features, module.in_features
    return tuple(module.weight.shape) if compat.is_linear(module) or is_table(module) else None


def adopted(model: nn.Module, weight_only: bool = False) -> dict[str, nn.Module]:
    """The pack's module for each layer that it can run, by name."""
    modules = model.named_modules()
    return {name: kind.adopt(module, weight_only) for name, module in modules if (kind := kind_of(module))}


def tracked_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the key of their weight. Each is given a `patched`, as the pack's Linear has."""
    layers: dict[str, Any] = {}
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if isinstance(weight, QuantizedTensor) and weight.dim() == 2:
            vars(module).setdefault("patched", PatchedWeight())
            layers[f"{name}.weight"] = module

    weights = {layer: math.prod(layer.weight.shape) for layer in layers.values()}
    others = [layer for layer in weights if compat.is_linear(layer) and not isinstance(layer, W6A8Linear)]
    are_few = sum(map(weights.__getitem__, others)) <= _FEW * sum(weights.values())
    for layer in others:
        layer.patched.stays_dense = are_few
    return layers


def storage_of(layer: Any) -> Storage:
    if isinstance(layer, W6A8Linear):
        return PLAIN
    if is_experts(layer):
        return Storage(experts=layer.num_experts, why_merged="a bank of experts")
    if is_table(layer):
        return Storage(why_merged="an embedding")
    smoothing = getattr(layer, "pre_quant_scale", None)
    return Storage(smoothing=smoothing, why_merged="another format", stays_dense=layer.patched.stays_dense)


def from_tensors(
    tensors: dict[str, Tensor], shape: tuple[int, ...], bias: Tensor | None, dtype: torch.dtype, weight_only: bool
) -> nn.Module:
    """A layer made of stored tensors, in any format that ComfyUI loads."""
    layer = compat.MixedLinear(shape[1], shape[0], bias=False)
    layer.factory_kwargs = {"device": None, "dtype": dtype}
    layer._full_precision_mm = weight_only
    layer.load_state_dict(compat.relabel(dict(tensors)), strict=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().to(dtype, copy=True), requires_grad=False)
    return W6A8Linear.adopt(layer, weight_only) if W6A8Linear.replaces(layer) else layer


def in_place_of(
    old: Any, tensors: dict[str, Tensor], bias: Tensor | None, dtype: torch.dtype, weight_only: bool
) -> nn.Module:
    """A layer of the kind of `old`, which has a `dense_shape`, made of stored tensors."""
    *_, k = dense_shape(old) or ()
    tensors = flattened(tensors)
    linear: Any = from_tensors(tensors, (len(tensors["weight"]), k), bias, dtype, weight_only)
    if not (is_experts(old) or is_table(old)):
        return linear

    marked = is_marked_full_precision(linear)
    layer: PackedLayer
    if is_experts(old):
        layer = W6A8Experts(old, linear.weight, linear.bias, weight_only or marked)
    else:
        layer = W6A8Embedding.around(old, linear.weight, weight_only or marked)
    layer.marked_full_precision = marked
    return layer


def with_loadable_banks(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make each bank that the pack runs one packed weight, which any ComfyUI takes as if it were a dense one.

    Before 0.42, ComfyUI raises on such a bank's stored tensors, or forgets its rotation. Call this before `relabel`.
    """
    for layer, parts in group_by_layer(state.items()).items():
        if not (is_bank(layer) and MARKER in parts):
            continue
        stored = from_marker(parse_marker(parts[MARKER]))
        if not stored.is_own:
            continue
        tensors = flattened({part: tensor for part, tensor in parts.items() if part != "bias"})
        rows, width = tensors["weight"].shape
        tall: Any = from_tensors(tensors, (rows, width * 8 // stored.bits), None, torch.bfloat16, False)
        if layout.is_packed(weight := tall.weight):
            if is_marked_full_precision(tall):
                weight = layout.wrap(layout.unwrap(weight), weight.dtype, weight_only=True)
            for part in tensors:
                del state[f"{layer}.{part}"]
            state[f"{layer}.weight"] = weight.detach()
    return state
