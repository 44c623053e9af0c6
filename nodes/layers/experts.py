"""The module that holds a packed bank of a mixture of experts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import comfy.ops
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ... import kernels
from ...kernels.log import warn_once
from ...ops.tensor import layout
from ..host import compat
from .base import PackedLayer

_BY_ROW = ("weight", "weight_scale", "weight_s_rel", "weight_s_channel")


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "expert_linear")


def flattened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The stored tensors of a bank, as those of one tall Linear."""
    stacked = tensors["weight"].dim() == 3
    return {
        part: tensor.flatten(0, 1) if stacked and part in _BY_ROW and tensor.dim() > 1 else tensor
        for part, tensor in tensors.items()
    }


class W6A8Experts(PackedLayer, compat.MixedExperts):
    """ComfyUI's bank on the pack's kernels. The weight is held flat, [experts * N, K], and files stack it."""

    num_experts: int

    def __init__(self, bank: Any, weight: QuantizedTensor, bias: Tensor | None, weight_only: bool = False) -> None:
        compat.MixedExperts.__init__(self, bank.num_experts, bank.in_features, bank.out_features, bias=False)
        self._hold(weight, bias, weight_only)
        self._resident_bank: tuple[Any, Any] | None = None

    @classmethod
    def replaces(cls, module: nn.Module) -> bool:
        return is_experts(module) and layout.is_packed(getattr(module, "weight", None))

    @classmethod
    def like(cls, module: Any, weight_only: bool) -> W6A8Experts:
        return cls(module, module.weight, None if module.bias is None else module.bias.clone(), weight_only)

    def marker(self) -> dict[str, Any]:
        return self.format.marker(self.num_experts)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        for part in _BY_ROW:
            if prefix + part in state:
                state[prefix + part] = state[prefix + part].unflatten(0, (self.num_experts, -1))
        return state

    def _rows_of(self, i: int) -> slice:
        return slice(i * self.out_features, (i + 1) * self.out_features)

    def expert_weight(self, i: int) -> QuantizedTensor:
        return layout.wrap(layout.unwrap(self.weight).rows(self._rows_of(i)), self.weight.dtype)

    @contextlib.contextmanager
    def bank_resident(self, x: Tensor) -> Iterator[W6A8Experts]:
        # In the weight's own dtype, or ComfyUI would dequantize the whole bank.
        with comfy.ops.CastBiasWeightContext(
            self, None, self.weight.dtype, x.device, x.dtype, offloadable=True, want_requant=True
        ) as self._resident_bank:
            try:
                yield self
            finally:
                self._resident_bank = None

    def expert_linear(self, x: Tensor, i: int) -> Tensor:
        if self._resident_bank is None:
            with self.bank_resident(x):
                return self.expert_linear(x, i)
        bank, biases = self._resident_bank
        rows, bias = self._rows_of(i), None if biases is None else biases[i]
        if not isinstance(bank, QuantizedTensor):
            warn_once("banks of experts are dequantized at every step, which is slow, because they are patched.")
            weight = bank[rows].to(x.dtype)
        elif self._full_precision_mm:
            weight = kernels.dequantize(layout.unwrap(bank).rows(rows), x.dtype)
        else:
            return kernels.linear(x, layout.unwrap(bank).rows(rows), bias, None, self.calls)
        self.calls["dequantized"] += 1
        return nn.functional.linear(x, weight, bias)
