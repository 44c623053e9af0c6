"""The linear layers that the pack is measured against. Each maker takes a BF16 weight on the GPU."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, partial

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor
from torch.nn import functional

from comfy_w6a8.ops.quantize.quantizer import rotation_for

Layer = Callable[[Tensor], Tensor]


def kitchen_weight(weight: Tensor, bits: int, group_size: int = 16) -> QuantizedTensor:
    rotation = rotation_for(weight.shape[1])
    if bits == 8:
        options = {"per_channel": True, "convrot": True}
        return QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", convrot_groupsize=rotation, **options)
    return QuantizedTensor.from_float(
        weight, "AsymW4A8Int8Layout", bits=bits, group_size=group_size, convrot_groupsize=rotation
    )


def humming(weight: Tensor) -> Layer:
    """Humming's W6A8 as vLLM loads it: groups of 32, INT8 activations per token."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layer = HummingLayer(
        shape_n=weight.shape[0], shape_k=weight.shape[1], torch_dtype=weight.dtype,
        weight_config={"dtype": "int6", "group_size": 32}, input_config={"dtype": "int8"},
        pad_n_to_multiple=256, pad_k_to_multiple=128,
    ).to(weight.device)  # fmt: skip
    layer.load_from_unquantized(weight)
    layer.transform()
    ranges = get_heuristics_config(layer.humming_config, device=weight.device)

    @cache
    def setting(m: int) -> str:  # its own default for this M; left alone it compiles every range
        return next(json.dumps(config) for low, high, config in ranges if low < m <= high)

    return lambda x: layer(x, tuning_config=setting(len(x)))


def ceiling(weight: Tensor, m: int) -> Layer:
    """A bare FP8 GEMM: the tensor-core rate of INT8, with nothing to quantize or decode."""
    a = torch.randn(m, weight.shape[1], device=weight.device).to(torch.float8_e4m3fn)
    b, one = (weight / weight.std()).to(torch.float8_e4m3fn).t(), torch.ones((), device=weight.device)
    return lambda x: torch._scaled_mm(a, b, one, one, out_dtype=x.dtype)


PEERS: dict[str, Callable[[Tensor], Layer]] = {
    "BF16": lambda weight: partial(functional.linear, weight=weight),
    "kitchen W6A8": lambda weight: partial(functional.linear, weight=kitchen_weight(weight, 6)),
    "kitchen INT8": lambda weight: partial(functional.linear, weight=kitchen_weight(weight, 8)),
    "Humming": humming,
}
