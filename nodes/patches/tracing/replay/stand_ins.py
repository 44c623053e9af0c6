"""While a block is recorded, its attention and its dense layers are one operation each, like its packed layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import comfy.ops
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor, nn

from ....layers.linear import W6A8Linear
from ....layers.one_operation import one_operation
from ...attention import OVERRIDE
from .inputs import Members


class _Override:
    def __init__(self, original: Callable[..., Tensor] | None) -> None:
        self.original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return _attention(*args, **kwargs)


@one_operation
def _attention(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    override = kwargs["transformer_options"].get(OVERRIDE)
    override = override.original if type(override) is _Override else override
    return own(*args, **kwargs) if override is None else override(own, *args, **kwargs)


class _TorchAttention:
    """For a call that has no options to carry an override. ComfyUI sets the order of torch's kernels around this."""

    def __init__(self, original: Callable[..., Tensor]) -> None:
        self.original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return _torch_attention(*args, **kwargs)


@one_operation
def _torch_attention(*args: Any, **kwargs: Any) -> Tensor:
    function = comfy.ops.scaled_dot_product_attention
    while type(function) is _TorchAttention:  # another card's thread may be recording too
        function = function.original
    return function(*args, **kwargs)


@one_operation
def _dense_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    return type(layer).forward(layer, *args, **kwargs)


def _can_override(members: Members, options: dict[str, Any]) -> bool:
    """Not a kernel that the model names, nor one that takes q, k and v over in order to free them early."""
    if OVERRIDE not in options and any(getattr(setting, "function", None) for setting in members.attention_settings()):
        return False
    return getattr(options.get(OVERRIDE, comfy_attention.optimized_attention), "container_function", None) is None


@contextlib.contextmanager
def _replaced(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        table.update(before)
        if not before:
            del table[key]


@contextlib.contextmanager
def standing_in(members: Members, options: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _can_override(members, options):
            stack.enter_context(_replaced(options, OVERRIDE, _Override(options.get(OVERRIDE))))
        torch_attention = _TorchAttention(comfy.ops.scaled_dot_product_attention)
        stack.enter_context(_replaced(vars(comfy.ops), "scaled_dot_product_attention", torch_attention))
        for layer in members.layers:
            if type(layer) is not W6A8Linear:
                stack.enter_context(_replaced(vars(layer), "forward", partial(_dense_layer, layer)))
        yield
