"""The kinds of layer that the pack runs, and finding them in a model. A kind is one row."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..host import compat
from .base import PackedLayer
from .experts import W6A8Experts
from .linear import W6A8Linear

KINDS: tuple[type[PackedLayer], ...] = (W6A8Linear, W6A8Experts)


def kind_of(module: nn.Module) -> type[PackedLayer] | None:
    """The class that runs `module` on the pack's kernels, whether it is the pack's already or a stock loader's."""
    return next((kind for kind in KINDS if kind.replaces(module)), None)


def adopted(model: nn.Module, weight_only: bool = False) -> dict[str, nn.Module]:
    """The pack's module for each layer that it can run, by name."""
    return {name: kind.like(module, weight_only) for name, module in model.named_modules() if (kind := kind_of(module))}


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
    return W6A8Linear(layer.weight, layer.bias, weight_only) if W6A8Linear.replaces(layer) else layer
