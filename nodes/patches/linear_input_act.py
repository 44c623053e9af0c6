"""Wrappers of `comfy.ops.linear_input_act`. Each passes on every call that is not for one of its own layers.

No ComfyUI fuses through the module: older ones know only their own INT8 layout, and the newest calls the
bare weight, which has no branch and is never recorded.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...kernels import Fusion
from ...kernels.unfused import fusion_for
from .. import patch_switches
from ..host import linear_groups
from ..host.compat import is_watched
from ..layers.linear import W6A8Linear


@contextlib.contextmanager
def absorbed(
    width: int, x: Tensor, input_act: str | None, act_weight: Any = None, act_eps: float = 0.0,
    residual: Tensor | None = None, residual_scale: Tensor | None = None,
) -> Iterator[Fusion | None]:  # fmt: skip
    """The arguments of `linear_input_act`, for a kernel with `width` outputs. None if it cannot take them."""
    norm: Any = act_weight
    if not isinstance(act_weight, nn.Module):
        yield fusion_for(width, x, input_act, act_weight, act_eps, residual, residual_scale)
    elif norm.weight is None or norm.eps is None or is_watched(norm):
        yield None
    else:
        with comfy.ops.CastBiasWeightContext(norm, x, offloadable=True) as (scale, _):
            yield fusion_for(width, x, input_act, scale, norm.eps, residual, residual_scale)


def _fused(
    layer: W6A8Linear, x: Tensor, input_act: str | None, act_weight: Any = None, act_eps: float = 0.0,
    residual: Tensor | None = None, residual_scale: Tensor | None = None, *newer: Any, **named: Any,
) -> Tensor | None:  # fmt: skip
    """None where the call must go to ComfyUI."""
    if newer or named or is_watched(layer):
        return None
    with absorbed(layer.out_features, x, input_act, act_weight, act_eps, residual, residual_scale) as around:
        return around and layer(x, around=around)


@functools.cache
def install() -> None:
    """Called once a model of the pack exists."""
    stock = comfy.ops.linear_input_act

    @functools.wraps(stock)
    def linear_input_act(linear: Any, *args: Any, **kwargs: Any) -> Any:
        ours = isinstance(linear, W6A8Linear) and not torch.compiler.is_compiling()
        out = _fused(linear, *args, **kwargs) if ours else None
        return stock(linear, *args, **kwargs) if out is None else out

    comfy.ops.linear_input_act = linear_input_act


@contextlib.contextmanager
def called_as_modules(layers: Iterable[nn.Module]) -> Iterator[None]:
    """While these layers are recorded."""
    forced = {layer for layer in layers if not getattr(layer, "comfy_force_forward", False)}
    if not forced or not patch_switches.is_on("linear_input_act"):
        yield
        return
    fused = comfy.ops.linear_input_act

    def apart(linear: Any, x: Tensor, input_act: str, *more: Any, **named: Any) -> Tensor:
        if linear not in forced or more or named or input_act not in comfy.ops.INPUT_ACT_EAGER:
            return fused(linear, x, input_act, *more, **named)
        return linear(comfy.ops.INPUT_ACT_EAGER[input_act](x))

    comfy.ops.linear_input_act = apart
    for layer in forced:
        vars(layer)["comfy_force_forward"] = True  # newer ComfyUIs ask this
    for group in linear_groups.groups_of(forced):
        linear_groups.regroup(group, {})  # one that is joined already would not ask again
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused
        for layer in forced:
            del layer.comfy_force_forward
