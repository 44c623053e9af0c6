"""The bits of the packed formats and their rotation, in plain torch on any device."""

from __future__ import annotations

from functools import cache, reduce
from operator import or_

import torch
from torch import Tensor

# By the bits of a code. A row holds one plane after the other, from the low bits of its codes to the top ones.
PLANES = {3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2)}


def _plane(fields: Tensor, width: int) -> Tensor:
    """Fields of `width` bits side by side in bytes, the first column in the lowest bits."""
    count = 8 // width
    return reduce(or_, (fields[:, column::count] << column * width for column in range(count)))


def _fields(plane: Tensor, width: int) -> Tensor:
    return torch.stack([plane >> shift for shift in range(0, 8, width)], dim=2).flatten(1) & (1 << width) - 1


def pack(codes: Tensor, bits: int = 6) -> Tensor:
    """uint8 [N, K] codes to int8 [N, K * bits/8]."""
    low, *top = PLANES[bits]
    planes = [_plane(codes & (1 << low) - 1, low), *(_plane(codes >> low, width) for width in top)]
    return torch.cat(planes, dim=1).view(torch.int8)


def unpack(packed: Tensor, bits: int = 6) -> Tensor:
    raw, (low, *top) = packed.view(torch.uint8), PLANES[bits]
    low_plane, top_plane = raw.tensor_split([raw.shape[1] // bits * low], dim=1)
    codes = _fields(low_plane, low)
    return codes | _fields(top_plane, *top) << low if top else codes


def zero_code(bits: int) -> int:
    """Without a codebook, a code stands for its distance from this one."""
    return 1 << bits - 1


@cache
def _e4m3_table(device: torch.device) -> Tensor:
    # Made on the CPU, because Apple GPUs have no 8-bit floats.
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().to(device)


def scale_values(group_scales: Tensor) -> Tensor:
    if group_scales.dtype == torch.float32:
        return group_scales
    return _e4m3_table(group_scales.device)[group_scales.int()]


def level(steps: Tensor, scales: Tensor) -> Tensor:
    """The INT8 value, as a float, of what a code stands for, under a group scale."""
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
