"""The module that holds a 6-bit bank of a mixture of experts."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import comfy.ops
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ... import kernels
from ...kernels import Packed
from ...ops.formats import MARKER, W6A8, Format, marker_tensor
from ...ops.tensor import layout
from ..host import compat


class W6A8Experts(compat.MixedExperts):
    """ComfyUI's bank on the pack's kernels. The weight is flat, [experts * N, K], as files store it."""

    def __init__(self, bank: Any, weight_only: bool = False) -> None:
        super().__init__(bank.num_experts, bank.in_features, bank.out_features, bias=False)
        self.weight = nn.Parameter(layout.wrap(layout.unwrap(bank.weight), bank.weight.dtype), requires_grad=False)
        self.bias = None if bank.bias is None else nn.Parameter(bank.bias.clone(), requires_grad=False)
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        self._full_precision_mm = weight_only
        self._resident_bank: tuple[Any, Any] | None = None
        self.calls: Counter[str] = Counter()
        compat.mark_six_bit(self)

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> dict[str, Tensor]:
        state, packed = super().state_dict(*args, prefix=prefix, **kwargs), layout.unwrap(self.weight)
        marker = Format(W6A8, packed.group_size, packed.rotation).marker()
        state[prefix + MARKER] = marker_tensor(marker | {"num_experts": self.num_experts})
        return state

    def _expert(self, bank: QuantizedTensor, i: int) -> Packed:
        return layout.unwrap(bank).rows(slice(i * self.out_features, (i + 1) * self.out_features))

    def expert_weight(self, i: int) -> QuantizedTensor:
        return layout.wrap(self._expert(self.weight, i), self.weight.dtype)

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
        weight, bias = self._expert(bank, i), None if biases is None else biases[i]
        if not self._full_precision_mm:
            return kernels.linear(x, weight, bias, None, self.calls)
        self.calls["dequantized"] += 1
        return nn.functional.linear(x, kernels.dequantize(weight, x.dtype), bias)


def is_six_bit_bank(module: nn.Module) -> bool:
    return hasattr(module, "expert_linear") and layout.is_six_bit(getattr(module, "weight", None))
