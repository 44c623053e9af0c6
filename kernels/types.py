"""What the backends take and return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# A decoded weight never takes more scratch than this; a larger one goes slab by slab.
SCRATCH_BYTES = 120 << 20
ROTATIONS = (64, 256)  # that the GPU backends have kernels for
MAX_INT8_RANK = 128  # of `Fusion.down_int8`. Above it, torch's GEMM is the faster way to `down`'s product
HEAD_WIDTHS = (32, 64, 128, 256)  # that `head_norm` has kernels for


class Packed(NamedTuple):
    """A rotated weight of N rows and K columns, whose codes decode to INT8. At 8 bits they are INT8 already."""

    codes: Tensor  # int8 [N, K * bits/8]
    group_scales: Tensor  # [N, K/group_size]: e4m3 bytes held as uint8, or float32. At 8 bits it has no columns
    row_scales: Tensor  # float32 [N]
    group_size: int  # 0 at 8 bits
    rotation: int
    bits: int = 6  # 4, 6 or 8
    codebook: Tensor | None = None  # float32 [16]: what a 4-bit code stands for. Without one, that is code - 8

    @classmethod
    def of_int8(cls, values: Tensor, row_scales: Tensor, rotation: int) -> Packed:
        return cls(values, values.new_empty(len(values), 0, dtype=torch.uint8), row_scales, 0, rotation, 8)

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape
        return rows, width * 8 // self.bits

    def rows(self, span: slice) -> Packed:
        return self._replace(
            codes=self.codes[span], group_scales=self.group_scales[span], row_scales=self.row_scales[span]
        )


class Fusion(NamedTuple):
    """Work around a linear layer that a kernel may absorb.

    With `a = cat(lead, act(x))`, the result is `residual + residual_scale * (linear(a) + a @ down.T @ up.T)`.
    """

    act: str | None = None  # "gelu_tanh", "swiglu" or "rms_norm"
    act_weight: Tensor | None = None  # [K], for rms_norm
    eps: float = 0.0
    residual: Tensor | None = None
    residual_scale: Tensor | None = None
    down: Tensor | None = None  # [rank, K], in the dtype of x
    up: Tensor | None = None  # [N, rank], in the dtype of x
    lead: Tensor | None = None  # the first columns of the input, a multiple of 16; with gelu_tanh or swiglu only
    down_int8: Packed | None = None  # `down` again, for kernels that multiply it by the quantized input


class DispatchKey(NamedTuple):
    """What decides whether a backend can run a layer at all."""

    device: torch.device
    dtype: torch.dtype
    rotation: int = 256
    float_scales: bool = False


class Fit(NamedTuple):
    """Every group fitted under each of C trial row scales. t is a row over its scale, l its decoded levels."""

    sums: Tensor  # float32 [C, N, 3]: sum of (t - l)^2, of t * l and of l * l
    codes: Tensor | None  # uint8 [N, K], unpacked; only when asked for, with C = 1
    group_scales: Tensor | None  # uint8 [N, K/group_size]

    @classmethod
    def empty(cls, rotated: Tensor, trials: int, group_size: int, emit: bool) -> Fit:
        n, k = rotated.shape
        codes, scales = (rotated.new_empty(n, w, dtype=torch.uint8) if emit else None for w in (k, k // group_size))
        return cls(rotated.new_empty(trials, n, 3), codes, scales)


# x is contiguous or, beside a lead, has a `row_stride`. The bias and the result have its dtype.
LinearKernel = Callable[[Tensor, Packed, Tensor | None, Fusion | None], Tensor]


class UnavailableError(RuntimeError):
    """A backend cannot run here. The message is the reason."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # on the host, triton.cdiv costs microseconds


def row_stride(x: Tensor) -> int:
    """Elements from one row to the next, or 0 unless the rows are whole, evenly spaced and aligned to 16 bytes."""
    outer = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    step = outer[-1][1] if outer else x.shape[-1]
    even = all(above == size * stride for (_, above), (size, stride) in pairwise(outer))
    return step if even and x.stride(-1) == 1 and not (x.data_ptr() | step * x.itemsize) % 16 else 0


def spans(count: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def slab_rows(n: int, k: int) -> int:
    """How many weight rows to decode at a time: even slabs of whole tiles that fit the scratch."""
    if n * k <= SCRATCH_BYTES:
        return n
    tiles = ceil_div(n, 256)
    slabs = ceil_div(tiles, max(SCRATCH_BYTES // (256 * k), 1))
    return ceil_div(tiles, slabs) * 256
