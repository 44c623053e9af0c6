"""A weight as other programs store it."""

from __future__ import annotations

import torch
from torch import Tensor

from comfy_w6a8.ops.formats import MARKER, marker_tensor

Q6_K_WEIGHTS, _Q6_K_CODE_BYTES, _Q6_K_SCALES = 256, 192, 16  # in one block, which ends in an FP16 scale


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
        MARKER: marker_tensor({"format": "float8_e4m3fn"}),
    }
