"""Torch's matrix products on the pack's layouts. Importing this registers them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, register_layout_op
from comfy_kitchen.tensor.base import dequantize_args
from torch import Tensor

from ... import kernels
from ...kernels.log import warn_once
from ...kernels.types import spans
from .layout import LAYOUTS, WEIGHT_ONLY, is_own, unwrap

aten = torch.ops.aten
_PIECE = 1 << 26  # weights that are dense at one time: a head can have a billion


def _dense(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    warn_once(f"{op} used a packed weight other than as x @ weight.T + bias, so the weight was dequantized for it.")
    return op(*dequantize_args(args), **dequantize_args(kwargs))


def _fits(x: Tensor, weight: Any, bias: Tensor | None, transposed: bool) -> bool:
    return (
        is_own(weight)
        and weight._params.transposed == transposed
        and not isinstance(x, QuantizedTensor)
        and (bias is None or bias.dim() == 1)
    )


def _product(x: Tensor, weight: QuantizedTensor, bias: Tensor | None = None) -> Tensor:
    packed = unwrap(weight)
    if not weight._layout_cls.endswith(WEIGHT_ONLY):
        return kernels.linear(x, packed, bias)
    n, k = packed.shape
    out = torch.cat([x @ kernels.dequantize(packed.rows(span), x.dtype).T for span in spans(n, _PIECE // k)], dim=-1)
    return out if bias is None else out + bias


def _t(weight: QuantizedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> QuantizedTensor:
    params = weight._params
    flipped = dataclasses.replace(params, orig_shape=params.orig_shape[::-1], transposed=not params.transposed)
    return QuantizedTensor(weight._qdata, weight._layout_cls, flipped)


def _to(weight: QuantizedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A device and a type at once. Under inference mode, kitchen would dequantize the weight for it."""
    return weight.to(args[1]).to(args[2])


def _linear(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    weight, bias = args[1], args[2] if len(args) > 2 else None
    if _fits(x, weight, bias, False):
        return _product(x, weight, bias)
    return _dense(aten.linear.default, args, kwargs)


def _matmul(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if _fits(x, args[1], None, True):
        return _product(x, args[1])
    return _dense(aten.matmul.default, args, kwargs)


def _addmm(bias: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    _, x, weight = args
    if _fits(x, weight, bias, True) and kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1:
        return _product(x, weight, bias)
    return _dense(aten.addmm.default, args, kwargs)


_HANDLERS = {
    aten.t.default: _t,
    aten.to.device: _to,
    aten.linear.default: _linear,
    aten.mm.default: _matmul,
    aten.matmul.default: _matmul,
    aten.addmm.default: _addmm,
}
for _layout in LAYOUTS.values():
    for _op, _handler in _HANDLERS.items():
        register_layout_op(_op, _layout)(_handler)
