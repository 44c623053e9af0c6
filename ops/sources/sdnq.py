"""The 8-bit checkpoints of SDNQ, SD.Next's quantizer. Only their config tells a rotated weight from a plain one."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..errors import USE_ORIGINAL, W6A8Error
from ..formats.decoding import DENSE, FP8, Decoded, Tensors
from .decoding import Layer

_METHOD = "sdnq"
# Neither shows in the tensors: a convolution may be stored as a matrix.
_UNREAD_OPTIONS = ("use_hadamard", "quant_conv")


def claims(layer: Layer) -> bool:
    """Norms have a `scale` too, but no weight beside it."""
    return layer.has("weight") and layer.has("scale") and layer.scheme.method == _METHOD


def _option_is_on(config: object, option: str) -> bool:
    """For the whole model, or in the settings of any of its layers."""
    if not isinstance(config, dict):
        return False
    return bool(config.get(option)) or any(_option_is_on(value, option) for value in config.values())


def decode(layer: Layer) -> Decoded:
    """A weight is [n, k], or [n, groups, group size], or [k, n]. Its scale has a 1 where it is shared."""
    config = layer.config(_METHOD)
    if option := next((option for option in _UNREAD_OPTIONS if _option_is_on(config, option)), None):
        raise W6A8Error(f"its SDNQ config has {option}, which this pack does not read", USE_ORIGINAL)
    if not layer.has("weight", *FP8, torch.int8):
        problem = f"its weight and scale are SDNQ in {layer.parts['weight'].spec.dtype}, and only FP8 and INT8 are read"
        raise W6A8Error(problem, USE_ORIGINAL)
    shape = layer.take("weight", (*FP8, torch.int8))
    if len(shape) not in (2, 3) or not math.prod(shape):
        raise layer.mismatch("weight")
    by_rows = (*shape[:-1], 1)
    # SDNQ turns the weights that it multiplies in 8 bits, and one scale in all does not show whether it did.
    whole = () if _option_is_on(config, "use_quantized_matmul") else ((), (1,), (1, 1))
    turned = ((1, shape[1]),) if len(shape) == 2 else ()
    scales = layer.take("scale", DENSE, by_rows, *whole, *turned)
    is_turned = scales != by_rows and scales in turned

    def rows(t: Tensors, span: slice) -> Tensor:
        codes, scale = (t["weight"].T, t["scale"].T) if is_turned else (t["weight"], t["scale"])
        return (codes[span].float() * (scale[span] if scale.numel() > 1 else scale).float()).flatten(1)

    n, k = (shape[1], shape[0]) if is_turned else (shape[0], math.prod(shape[1:]))
    return Decoded(f"SDNQ {'FP8' if layer.has('weight', *FP8) else 'INT8'}", 8, (n, k), rows)
