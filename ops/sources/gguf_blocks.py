"""The common GGUF types, decoded with torch on the device of their bytes.

Each decoder takes a uint8 tensor with one block in each row, and gives float32 with that block's weights in each row.
They multiply in the order that ggml does, so the results have the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(raw: Tensor) -> Tensor:
    return raw.view(torch.float16).float()


def _fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Unpack values of `bits` bits. Each `run` of bytes holds `run` values in its lowest bits, the next above those."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=raw.device)
    return ((raw.unflatten(1, (-1, 1, run)) >> shifts[:, None]) & (2**bits - 1)).flatten(1)


def _joined(low: Tensor, high: Tensor, low_bits: int = 4) -> Tensor:
    return (low | high << low_bits).view(torch.int8)


def _scaled(codes: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    """A block has as many groups of weights as it has scales."""
    weights = codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]
    return (weights if minimums is None else weights.sub_(minimums[..., None])).flatten(1)


def _q4_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return (_fields(codes, 4, 16).view(torch.int8) - 8) * _half(scale)


def _q4_1(blocks: Tensor) -> Tensor:
    scale, offset, codes = blocks.split([2, 2, 16], 1)
    return _fields(codes, 4, 16) * _half(scale) + _half(offset)


def _q5_0(blocks: Tensor) -> Tensor:
    scale, high, low = blocks.split([2, 4, 16], 1)
    return (_joined(_fields(low, 4, 16), _fields(high, 1, 1)) - 16) * _half(scale)


def _q5_1(blocks: Tensor) -> Tensor:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], 1)
    return _joined(_fields(low, 4, 16), _fields(high, 1, 1)) * _half(scale) + _half(offset)


def _q8_0(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 32], 1)
    return codes.view(torch.int8) * _half(scale)


def _q2_k(blocks: Tensor) -> Tensor:
    groups, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    return _scaled(_fields(codes, 2, 32), (groups & 15) * _half(scale), (groups >> 4) * _half(minimum))


def _q3_k(blocks: Tensor) -> Tensor:
    high, low, groups_low, groups_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    groups = _joined(_fields(groups_low, 4, 8), _fields(groups_high, 2, 4)) - 32
    return _scaled(_joined(_fields(low, 2, 32), _fields(high, 1, 32), 2) - 4, groups * _half(scale))


def _with_six_bit_groups(codes: Tensor, head: Tensor) -> Tensor:
    """Of eight groups, the first four have a byte for each number. The others take its two spare bits and a nibble."""
    scale, minimum, scales, minimums, nibbles = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([scales & 63, _joined(nibbles & 15, scales >> 6)], 1)
    minimums = torch.cat([minimums & 63, _joined(nibbles >> 4, minimums >> 6)], 1)
    return _scaled(codes, scales * _half(scale), minimums * _half(minimum))


def _q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split([16, 128], 1)
    return _with_six_bit_groups(_fields(codes, 4, 32), head)


def _q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _with_six_bit_groups(_joined(_fields(low, 4, 32), _fields(high, 1, 32)), head)


def _q6_k(blocks: Tensor) -> Tensor:
    low, high, groups, scale = blocks.split([128, 64, 16, 2], 1)
    return _scaled(_joined(_fields(low, 4, 64), _fields(high, 2, 32)) - 32, groups.view(torch.int8) * _half(scale))


def _iq4_levels(codes: Tensor) -> Tensor:
    return torch.tensor(_IQ4_LEVELS, dtype=torch.int8, device=codes.device)[_fields(codes, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Tensor:
    scale, codes = blocks.split([2, 16], 1)
    return _iq4_levels(codes) * _half(scale)


def _iq4_xs(blocks: Tensor) -> Tensor:
    scale, groups_high, groups_low, codes = blocks.split([2, 2, 4, 128], 1)
    groups = _joined(_fields(groups_low, 4, 1), _fields(groups_high, 2, 1)) - 32
    return _scaled(_iq4_levels(codes), groups * _half(scale))


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": _q4_0, "Q4_1": _q4_1, "Q5_0": _q5_0, "Q5_1": _q5_1, "Q8_0": _q8_0,
    "Q2_K": _q2_k, "Q3_K": _q3_k, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs,
}  # fmt: skip
