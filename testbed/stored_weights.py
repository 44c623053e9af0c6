"""A weight as other programs store it."""

from __future__ import annotations

import json

import torch
from torch import Tensor

Q6_K_WEIGHTS, _Q6_K_CODE_BYTES, _Q6_K_SCALES = 256, 192, 16  # in one block, which ends in an FP16 scale


def _marker(**fields: object) -> Tensor:
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def random_q6_k(like: Tensor) -> Tensor:
    """Valid blocks that decode to weights of the usual size, but not to those of `like`."""
    count = like.numel() // Q6_K_WEIGHTS
    codes = torch.randint(256, (count, _Q6_K_CODE_BYTES), dtype=torch.uint8, device=like.device)
    spread = 64 / 12**0.5  # of uniform 6-bit codes
    scale = like.new_full((count, 1), like.shape[1] ** -0.5 / spread, dtype=torch.float16)
    return torch.cat([codes, codes.new_ones(count, _Q6_K_SCALES), scale.view(torch.uint8)], 1).view(len(like), -1)


def scaled_fp8(weight: Tensor) -> dict[str, Tensor]:
    scale = weight.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max
    return {
        "weight": (weight.float() / scale).to(torch.float8_e4m3fn),
        "weight_scale": scale,
        "input_scale": torch.ones_like(scale),
        "comfy_quant": _marker(format="float8_e4m3fn"),
    }


def int8_convrot(weight: Tensor) -> dict[str, Tensor]:
    """By comfy-kitchen's quantizer. Rows must be a multiple of 256 long."""
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    codes, params = TensorWiseINT8Layout.quantize(weight, per_channel=True, convrot=True)
    marker = _marker(format="int8_tensorwise", convrot=True, convrot_groupsize=params.convrot_groupsize)
    return {"weight": codes, "weight_scale": params.scale, "comfy_quant": marker}


def q8_0(weight: Tensor) -> dict[str, Tensor]:
    """GGUF's blocks as bytes: an FP16 scale, then 32 codes."""
    blocks = weight.float().view(-1, 32)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).half()
    codes = (blocks / scales).round().clamp(-127, 127).to(torch.int8)
    return {"weight": torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 1).view(len(weight), -1)}
