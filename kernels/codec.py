"""The bits of the packed formats and their rotation, in plain torch on any device."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


def pack(codes: Tensor) -> Tensor:
    """uint8 [N, K] codes in 0..63 to int8 [N, 3K/4]: the low nibbles, then the top bit pairs."""
    low, top = codes & 15, codes >> 4
    nibbles = low[:, 0::2] | low[:, 1::2] << 4
    pairs = top[:, 0::4] | top[:, 1::4] << 2 | top[:, 2::4] << 4 | top[:, 3::4] << 6
    return torch.cat([nibbles, pairs], dim=1).view(torch.int8)


def unpack(packed: Tensor) -> Tensor:
    raw = packed.view(torch.uint8)
    nibbles, pairs = raw.tensor_split([raw.shape[1] // 3 * 2], dim=1)
    top = torch.stack([pairs << 4, pairs << 2, pairs, pairs >> 2], dim=2).flatten(1)
    return unpack_nibbles(nibbles) | top & 48


def unpack_nibbles(packed: Tensor) -> Tensor:
    """int8 [N, K/2] to uint8 [N, K]. An even column is a low nibble."""
    raw = packed.view(torch.uint8)
    return torch.stack([raw & 15, raw >> 4], dim=2).flatten(1)


@cache
def _e4m3_table(device: torch.device) -> Tensor:
    # Made on the CPU, because Apple GPUs have no 8-bit floats.
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


def scale_values(group_scales: Tensor) -> Tensor:
    if group_scales.dtype == torch.float32:
        return group_scales
    return _e4m3_table(group_scales.device)[group_scales.int()]


def level(steps: Tensor, scales: Tensor) -> Tensor:
    """The INT8 value, as a float, of `code - 32` under a group scale."""
    return (steps * scales).round_().clamp_(-127, 127)


@cache
def hadamard(size: int, device: torch.device) -> Tensor:
    """The regular Hadamard matrix with entries of 1 and -1. `size` is a power of 4."""
    base = 1 - 2 * torch.eye(4, dtype=torch.float32).flip(0)
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return matrix.to(device)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in their own dtype. Autocast leaves alone a call that names its output."""
    return torch.mm(a.detach(), b, out=a.new_empty(a.shape[0], b.shape[1]))


def rotate(x: Tensor, rotation: int) -> Tensor:
    """Rotate blocks of columns; its own inverse. In float32, as FP16 overflows and BF16 loses accuracy."""
    blocks = x.float().reshape(-1, rotation)
    return product(blocks, hadamard(rotation, x.device)).mul_(rotation**-0.5).view(x.shape)
