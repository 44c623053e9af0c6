"""The module that holds a 6-bit weight inside a ComfyUI model."""

from __future__ import annotations

from collections import Counter
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from .. import kernels
from ..kernels.notices import warn_once
from ..ops import layout
from ..ops.formats import MARKER, W6A8, Format, marker_tensor
from . import host


class W6A8Linear(host.MixedLinear):
    """ComfyUI's mixed-precision Linear with a shorter path to the kernels.

    It ignores the patcher's `force_cast_weights`, which is what keeps stock text encoders off INT8.
    """

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None, weight_only: bool = False) -> None:
        n, k = weight.shape
        super().__init__(k, n, bias=False)
        self.factory_kwargs = {"device": None, "dtype": weight.dtype}
        self.weight = nn.Parameter(layout.wrap(layout.unwrap(weight), weight.dtype), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        self._full_precision_mm = weight_only
        self.calls: Counter[str] = Counter()  # by the name of the kernel that ran
        host.mark_six_bit(self)

    @property
    def format(self) -> Format:
        packed = layout.unwrap(self.weight)
        return Format(W6A8, packed.group_size, packed.rotation)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> dict[str, Tensor]:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state[prefix + MARKER] = marker_tensor(self.format.marker())  # ComfyUI 0.33 leaves out the sizes
        return state

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        compiling = torch.compiler.is_compiling()
        if self._full_precision_mm or not isinstance(weight, QuantizedTensor):
            if not compiling:
                self.calls["dequantized"] += 1
            if isinstance(weight, QuantizedTensor):
                weight = kernels.dequantize(layout.unwrap(weight), x.dtype)
            return nn.functional.linear(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))
        if compiling or x.requires_grad:
            return nn.functional.linear(x, weight, bias if bias is None else bias.to(x.dtype))
        return kernels.linear(x, layout.unwrap(weight), bias, None, self.calls)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        comfy.ops.run_every_op()
        weight, bias = self.weight, self.bias
        resident = weight.device == x.device and (bias is None or bias.device == x.device)
        if resident and not (self.weight_function or self.bias_function):
            return self._run(x, weight, bias)
        if self.weight_function and not torch.compiler.is_compiling():
            warn_once("a patch on an offloaded layer makes ComfyUI dequantize it at every step, which is slow.")
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self, None, weight.dtype, x.device, x.dtype, offloadable=True, compute_dtype=x.dtype, want_requant=True
        )
        try:
            return self._run(x, weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)


def from_tensors(
    tensors: dict[str, Tensor], shape: tuple[int, ...], bias: Tensor | None, dtype: torch.dtype, weight_only: bool
) -> nn.Module:
    """A layer made of stored tensors, in any format that ComfyUI loads."""
    layer = host.MixedLinear(shape[1], shape[0], bias=False)
    layer.factory_kwargs = {"device": None, "dtype": dtype}
    layer._full_precision_mm = weight_only
    layer.load_state_dict(host.relabel(dict(tensors)), strict=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().to(dtype, copy=True), requires_grad=False)
    return W6A8Linear(layer.weight, layer.bias, weight_only) if layout.is_six_bit(layer.weight) else layer


def adopt(model: nn.Module, weight_only: bool = False) -> int:
    """Move the 6-bit layers of a model that nobody else holds onto the pack's kernels. Returns how many."""
    found = [(name, module) for name, module in model.named_modules() if is_six_bit_layer(module)]
    for name, module in found:
        model.set_submodule(name, W6A8Linear(module.weight, module.bias, weight_only))
    return len(found)


def is_six_bit_layer(module: nn.Module) -> bool:
    return host.is_linear(module) and layout.is_six_bit(module.weight)
