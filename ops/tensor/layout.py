"""The pack's 6-bit layout for comfy-kitchen's `QuantizedTensor`.

It extends kitchen's grouped layout for its parameters only. Every method that touches the bits is
the pack's own, because kitchen has no 6-bit code before 0.2.36.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout, QuantizedTensor, register_layout_class, register_layout_op
from comfy_kitchen.tensor.base import dequantize_args
from torch import Tensor

from ... import kernels
from ...kernels import Fusion, Packed
from ...kernels.log import warn_once
from ...kernels.unfused import ACTIVATIONS
from ..quantize import quantizer

LAYOUT = "ComfyW6A8Layout"
aten = torch.ops.aten


def _packed(codes: Tensor, params: Any) -> Packed:
    return Packed(codes, params.scale, params.s_channel, params.group_size, params.convrot_groupsize)


def _params(packed: Packed, dtype: torch.dtype) -> Any:
    # Held as bytes: Apple GPUs cannot hold 8-bit floats.
    scales = packed.group_scales
    return W6A8Layout.Params(
        scale=scales.view(torch.uint8) if scales.element_size() == 1 else scales.float(),
        s_channel=packed.row_scales.float(),
        group_size=packed.group_size,
        convrot_groupsize=packed.rotation,
        orig_dtype=dtype,
        orig_shape=packed.shape,
    )


def stored_tensors(packed: Packed) -> dict[str, Tensor]:
    """The tensors of a file, by what follows "weight" in their names."""
    scales = packed.group_scales
    if scales.dtype == torch.uint8 and scales.device.type != "mps":
        scales = scales.view(torch.float8_e4m3fn)
    return {"": packed.codes, "_s_rel": scales, "_s_channel": packed.row_scales}


def fusion_for(
    n: int, x: Tensor, act: str | None, act_weight: Tensor | None, eps: float,
    residual: Tensor | None, residual_scale: Tensor | None,
) -> Fusion | None:  # fmt: skip
    """The arguments of `linear_input_act` for a layer of n outputs. None if the kernels cannot take them."""
    act = None if act == "none" else act
    if act not in (None, *ACTIVATIONS):
        return None
    if act_weight is not None and (act_weight.device != x.device or act_weight.shape != x.shape[-1:]):
        return None
    if residual is None:
        return Fusion(act, act_weight, eps)
    if residual_scale is None or residual_scale.shape[-1:] != (residual_scale.numel(),):
        return None
    if residual.shape != (*x.shape[:-1], n) or not residual.dtype == residual_scale.dtype == x.dtype:
        return None
    return Fusion(act, act_weight, eps, residual, residual_scale.reshape(-1).expand(n))


class W6A8Layout(AsymW4A8Int8Layout):
    MIN_SM_VERSION = None

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        group_size: int = 16,
        convrot_groupsize: int | None = None,
        effort: str = "auto",
        stochastic_rounding: int | None = 0,
        **host_options: object,
    ) -> tuple[Tensor, Any]:
        seed = stochastic_rounding or None
        packed, _ = quantizer.quantize(tensor, group_size, effort, rotation=convrot_groupsize, seed=seed)
        return packed.codes, _params(packed, tensor.dtype)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return kernels.dequantize(_packed(qdata, params), params.orig_dtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, object]:
        # Fast, because a streamed layer with a stock LoRA is requantized at every step.
        params = qtensor._params
        return {"group_size": params.group_size, "convrot_groupsize": params.convrot_groupsize, "effort": "fast"}

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return stored_tensors(_packed(qdata, params))

    @classmethod
    def bits(cls, qtensor: QuantizedTensor) -> int:
        return 6

    @classmethod
    def optimize_for_gemv(cls, weight: QuantizedTensor, storage: Tensor) -> QuantizedTensor:
        return weight  # kitchen would repack it into a form that only its kernels read and nothing saves

    optimize_for_gemm = optimize_for_gemv

    @classmethod
    def linear_input_act(
        cls,
        weight: QuantizedTensor,
        x: Tensor,
        bias: Tensor | None = None,
        input_act: str | None = None,
        input_act_weight: Tensor | None = None,
        input_act_eps: float = 0.0,
        residual: Tensor | None = None,
        residual_scale: Tensor | None = None,
    ) -> Any:
        fusion = fusion_for(weight.shape[0], x, input_act, input_act_weight, input_act_eps, residual, residual_scale)
        if fusion is None or weight._params.transposed:
            return NotImplemented
        return kernels.linear(x, unwrap(weight), bias, fusion)


register_layout_class(LAYOUT, W6A8Layout)


def wrap(packed: Packed, dtype: torch.dtype) -> QuantizedTensor:
    return QuantizedTensor(packed.codes, LAYOUT, _params(packed, dtype))


def unwrap(weight: QuantizedTensor) -> Packed:
    return _packed(weight._qdata, weight._params)


def is_w6a8(weight: object) -> bool:
    """Whether this is a weight in the pack's layout."""
    return isinstance(weight, QuantizedTensor) and weight._layout_cls == LAYOUT


def is_six_bit(weight: object) -> bool:
    """Whether this is a 6-bit weight, in the pack's layout or in kitchen's."""
    return (
        isinstance(weight, QuantizedTensor)
        and issubclass(weight.layout_cls, AsymW4A8Int8Layout)
        and weight._qdata.dim() == 2
        and weight._qdata.shape[1] * 4 == weight.shape[-1] * 3
    )


def quantize_weight(weight: Tensor, group_size: int = 16, effort: str = "auto") -> QuantizedTensor:
    """A 6-bit copy of a Linear's [N, K] weight, on which `torch.nn.functional.linear` runs the pack's kernels."""
    return QuantizedTensor.from_float(weight, LAYOUT, group_size=group_size, effort=effort)


def _dense(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    warn_once(f"{op} used a 6-bit weight other than as x @ weight.T + bias, so the weight was dequantized for it.")
    return op(*dequantize_args(args), **dequantize_args(kwargs))


def _fits(x: Tensor, weight: Any, bias: Tensor | None, transposed: bool) -> bool:
    return (
        is_w6a8(weight)
        and weight._params.transposed == transposed
        and not isinstance(x, QuantizedTensor)
        and (bias is None or bias.dim() == 1)
    )


@register_layout_op(aten.t.default, W6A8Layout)
def _t(weight: QuantizedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> QuantizedTensor:
    params = weight._params
    flipped = dataclasses.replace(params, orig_shape=params.orig_shape[::-1], transposed=not params.transposed)
    return QuantizedTensor(weight._qdata, LAYOUT, flipped)


@register_layout_op(aten.linear.default, W6A8Layout)
def _linear(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    weight, bias = args[1], args[2] if len(args) > 2 else None
    if _fits(x, weight, bias, False):
        return kernels.linear(x, unwrap(weight), bias)
    return _dense(aten.linear.default, args, kwargs)


@register_layout_op(aten.mm.default, W6A8Layout)
@register_layout_op(aten.matmul.default, W6A8Layout)
def _matmul(x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if _fits(x, args[1], None, True):
        return kernels.linear(x, unwrap(args[1]))
    return _dense(aten.matmul.default, args, kwargs)


@register_layout_op(aten.addmm.default, W6A8Layout)
def _addmm(bias: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    _, x, weight = args
    if _fits(x, weight, bias, True) and kwargs.get("alpha", 1) == kwargs.get("beta", 1) == 1:
        return kernels.linear(x, unwrap(weight), bias)
    return _dense(aten.addmm.default, args, kwargs)
