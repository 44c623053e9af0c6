"""The pack's layouts for comfy-kitchen's `QuantizedTensor`: 3 to 6 bits, and rotated INT8.

They extend kitchen's layouts for their parameters, and run on the pack's kernels. Only at 4 and 8 bits
do they use kitchen's quantizer, as its oldest version has no other.
"""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout, QuantizedTensor, TensorWiseINT8Layout, register_layout_class
from torch import Tensor

from ... import kernels
from ...kernels import Packed
from ...kernels.types import ROTATIONS, SEARCHED_BITS
from ...kernels.unfused import fusion_for
from ..errors import W6A8Error
from ..formats import BY_BITS, OwnFormat
from ..quantize import codebook, quantizer
from ..quantize.encoding import Task

LAYOUT_NAMES = {bits: "ComfyInt8Layout" if bits == 8 else f"ComfyW{bits}A8Layout" for bits in BY_BITS}


def sixteen_levels(levels: Tensor) -> Tensor:
    """comfy-kitchen 0.2.31 takes no other codebook, so a 3-bit one is held twice over."""
    return levels.repeat(2) if levels.shape == (8,) else levels


def _packed(codes: Tensor, params: Any) -> Packed:
    if not hasattr(params, "s_channel"):
        row_scales = params.scale.float().reshape(-1).expand(len(codes)).contiguous()
        return Packed.of_int8(codes, row_scales, params.convrot_groupsize)
    bits = 8 * codes.shape[1] // params.orig_shape[0 if params.transposed else 1]
    scales = params.scale
    scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales.float()  # Apple has no 8-bit floats
    levels = None if params.codebook is None else (params.codebook[:8] if bits == 3 else params.codebook).float()
    return Packed(codes, scales, params.s_channel.float(), params.group_size, params.convrot_groupsize, bits, levels)


def _params(packed: Packed, dtype: torch.dtype) -> Any:
    shared = {"convrot_groupsize": packed.rotation, "orig_dtype": dtype, "orig_shape": packed.shape}
    if packed.bits == 8:
        return TensorWiseINT8Layout.Params(scale=packed.row_scales[:, None], convrot=True, **shared)
    return AsymW4A8Int8Layout.Params(
        scale=packed.group_scales,
        s_channel=packed.row_scales,
        codebook=None if packed.codebook is None else sixteen_levels(packed.codebook),
        group_size=packed.group_size,
        **shared,
    )


def _stored_tensors(packed: Packed) -> dict[str, Tensor]:
    """The tensors of a file, by what follows "weight" in their names."""
    if packed.bits == 8:
        return {"": packed.codes, "_scale": packed.row_scales[:, None]}
    scales = packed.group_scales
    if scales.dtype == torch.uint8 and scales.device.type != "mps":
        scales = scales.view(torch.float8_e4m3fn)
    levels = {} if packed.codebook is None else {"_codebook": packed.codebook}
    return {"": packed.codes, "_s_rel": scales, "_s_channel": packed.row_scales} | levels


class _OnOwnKernels:
    MIN_SM_VERSION = None

    @classmethod
    def quantize(cls, tensor: Tensor, **options: Any) -> tuple[Tensor, Any]:
        codes, params = super().quantize(tensor, **options)  # type: ignore[misc]
        return codes, _params(_packed(codes, params), tensor.dtype)

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return kernels.dequantize(_packed(qdata, params), params.orig_dtype)

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return _stored_tensors(_packed(qdata, params))

    @classmethod
    def bits(cls, qtensor: QuantizedTensor) -> int:
        return unwrap(qtensor).bits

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


class W6A8Layout(_OnOwnKernels, AsymW4A8Int8Layout):
    BITS: ClassVar[int] = 6

    @classmethod
    def quantize(
        cls,
        tensor: Tensor,
        group_size: int = 16,
        convrot_groupsize: int | None = None,
        effort: str = "auto",
        stochastic_rounding: int | None = 0,
        **comfyui_options: object,
    ) -> tuple[Tensor, Any]:
        seed = stochastic_rounding or None
        packed, _ = quantizer.quantize(tensor, group_size, effort, bits=cls.BITS, rotation=convrot_groupsize, seed=seed)
        return packed.codes, _params(packed, tensor.dtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, object]:
        # Fast, because a merge waits for every layer, and stochastic rounding undoes most of a longer search.
        params = qtensor._params
        return {"group_size": params.group_size, "convrot_groupsize": params.convrot_groupsize, "effort": "fast"}


class W5A8Layout(W6A8Layout):
    BITS = 5


class W4A8Layout(_OnOwnKernels, AsymW4A8Int8Layout):
    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, object]:
        packed = unwrap(qtensor)
        return {
            "group_size": packed.group_size,
            "convrot_groupsize": packed.rotation,
            "scale_dtype": torch.float32 if packed.group_scales.dtype == torch.float32 else torch.float8_e4m3fn,
            "codebook": packed.codebook is not None,
            "codebook_tensor": packed.codebook,
        }


class W3A8Layout(_OnOwnKernels, AsymW4A8Int8Layout):
    @classmethod
    def quantize(  # type: ignore[override]
        cls,
        tensor: Tensor,
        group_size: int,
        convrot_groupsize: int,
        codebook_tensor: Tensor,
        stochastic_rounding: int | None = 0,
        **comfyui_options: object,
    ) -> tuple[Tensor, Any]:
        task = Task(str(stochastic_rounding), "fast", tensor.device, bool(stochastic_rounding))
        packed, _ = codebook.quantize(tensor, codebook_tensor, group_size, convrot_groupsize, task)
        return packed.codes, _params(packed, tensor.dtype)

    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, object]:
        packed = unwrap(qtensor)
        sizes = {"group_size": packed.group_size, "convrot_groupsize": packed.rotation}
        return {**sizes, "codebook_tensor": packed.codebook}


class Int8Layout(_OnOwnKernels, TensorWiseINT8Layout):
    @classmethod
    def requantize_kwargs(cls, qtensor: QuantizedTensor) -> dict[str, object]:
        return {"per_channel": True, "convrot": True, "convrot_groupsize": qtensor._params.convrot_groupsize}


_CLASSES = {3: W3A8Layout, 4: W4A8Layout, 5: W5A8Layout, 6: W6A8Layout, 8: Int8Layout}
LAYOUTS: dict[str, type] = {name: _CLASSES[bits] for bits, name in LAYOUT_NAMES.items()}
# ComfyUI multiplies by the bare weight of a head, without its module. So the weight itself must know of weight_only.
WEIGHT_ONLY = "WeightOnly"
LAYOUTS |= {name + WEIGHT_ONLY: type(base.__name__ + WEIGHT_ONLY, (base,), {}) for name, base in LAYOUTS.items()}
for _name, _layout in LAYOUTS.items():
    register_layout_class(_name, _layout)


def wrap(packed: Packed, dtype: torch.dtype, weight_only: bool = False) -> QuantizedTensor:
    name = LAYOUT_NAMES[packed.bits] + (WEIGHT_ONLY if weight_only else "")
    return QuantizedTensor(packed.codes, name, _params(packed, dtype))


def unwrap(weight: QuantizedTensor) -> Packed:
    return _packed(weight._qdata, weight._params)


def is_own(weight: object) -> bool:
    """Whether this is a weight in one of the pack's layouts."""
    return isinstance(weight, QuantizedTensor) and weight._layout_cls in LAYOUTS


def is_packed(weight: object) -> bool:
    """Whether the pack's kernels can run this weight, in one of its layouts or in kitchen's."""
    if not isinstance(weight, QuantizedTensor) or weight._qdata.dim() != 2:
        return False
    params = weight._params
    if issubclass(weight.layout_cls, TensorWiseINT8Layout):
        return params.convrot and params.convrot_groupsize in ROTATIONS and params.scale.numel() in (1, len(weight))
    if not issubclass(weight.layout_cls, AsymW4A8Int8Layout) or getattr(params, "mma_packed", False):
        return False
    bits = 8 * weight._qdata.shape[1] / weight.shape[-1]
    usual = params.correction is None and params.convrot_groupsize in ROTATIONS and not params.group_size % 16
    return bits in (3, 5, 6) or (bits == 4 and usual)


def format_of(weight: QuantizedTensor) -> OwnFormat:
    """From the weight itself: a stock loader's marker may lack the sizes, or call 6 bits 4."""
    packed = unwrap(weight)
    return BY_BITS[packed.bits](packed.group_size, packed.rotation)


def quantize_weight(weight: Tensor, group_size: int = 16, effort: str = "auto", bits: int = 6) -> QuantizedTensor:
    """A 6- or 5-bit copy of a Linear's [N, K] weight, on which `torch.nn.functional.linear` runs the pack's kernels."""
    if bits not in SEARCHED_BITS:
        raise W6A8Error(f"quantize_weight does not make {bits}-bit weights", "Use 5 or 6 bits")
    return QuantizedTensor.from_float(weight, LAYOUT_NAMES[bits], group_size=group_size, effort=effort)
