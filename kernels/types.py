"""What the backends take and return."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# A decoded weight never takes more scratch than this; a larger one goes slab by slab.
SCRATCH_BYTES = 120 << 20
BITS = (3, 4, 5, 6, 8)
CODEBOOK_BITS = (3, 4)
SEARCHED_BITS = (5, 6)  # evenly spaced codes, whose scales `fit_groups` finds
ROTATIONS = (64, 256)  # that the GPU backends have kernels for
HEAD_WIDTHS = (32, 64, 128, 256)  # that `head_norm` and `qk_rope` have kernels for
# The longest side of an outer factor, and the longest row, that `kronecker_mix` has a kernel for.
MIX_FACTOR, MIX_ROW_BYTES = 32, 56 << 10

GATES = ("gelu_tanh", "swiglu")  # the activations that may go with a `Fusion.prefix`
HALVING = ("swiglu", "geglu")  # those whose input is twice as wide as their output
NORMS = ("rms_norm", "layer_norm")
ACTIVATIONS = (*GATES, "geglu", "gelu", "silu", "sigmoid_gate", *NORMS)


class WeightSpec(NamedTuple):
    """A `Packed` without its tensors."""

    n: int
    k: int
    bits: int
    group_size: int
    rotation: int
    float_scales: bool


class Packed(NamedTuple):
    """A rotated weight of N rows and K columns, whose codes decode to INT8. At 8 bits they are INT8 already."""

    codes: Tensor  # int8 [N, K * bits/8]
    group_scales: Tensor  # [N, K/group_size]: e4m3 bytes held as uint8, or float32. At 8 bits it has no columns
    row_scales: Tensor  # float32 [N]
    group_size: int  # 0 at 8 bits
    rotation: int
    bits: int = 6  # one of BITS
    codebook: Tensor | None = None  # float32 [2^bits], with CODEBOOK_BITS only: what each code stands for

    @classmethod
    def of_int8(cls, values: Tensor, row_scales: Tensor, rotation: int) -> Packed:
        return cls(values, values.new_empty(len(values), 0, dtype=torch.uint8), row_scales, 0, rotation, 8)

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.codes.shape
        return rows, width * 8 // self.bits

    @property
    def spec(self) -> WeightSpec:
        float_scales = self.group_scales.dtype == torch.float32
        return WeightSpec(*self.shape, self.bits, self.group_size, self.rotation, float_scales)

    def rows(self, span: slice) -> Packed:
        return self._replace(
            codes=self.codes[span], group_scales=self.group_scales[span], row_scales=self.row_scales[span]
        )


class Fusion(NamedTuple):
    """Work around a linear layer that a kernel may absorb.

    With `a = cat(prefix, act(x))`, the result is `residual + residual_scale * linear(a)`.
    After a norm, `a` is `(norm(x) * act_weight + act_bias) * (1 + scale) + shift`. Under a sigmoid gate it is
    `x * sigmoid(scale)`.

    `scale`, `shift` and `residual_scale` each hold one vector, or one for each of some equal runs of
    rows: for each batch item, frame or token. With `vector_index`, they hold the vectors that it names.
    """

    act: str | None = None  # one of ACTIVATIONS. SwiGLU's gate is the first half of x, and GEGLU's the second
    act_weight: Tensor | None = None  # [K]
    eps: float = 0.0
    residual: Tensor | None = None
    residual_scale: Tensor | None = None
    prefix: Tensor | None = None  # input columns that skip the activation, in multiples of 16; with GATES only
    act_bias: Tensor | None = None  # [K]
    scale: Tensor | None = None
    shift: Tensor | None = None
    in_place: bool = False  # the result is written over the residual, which must be contiguous
    vector_index: Tensor | None = None  # int32 [rows]. Its values are not checked


class LayerSpec(NamedTuple):
    weight: WeightSpec
    rank: int  # of its branch
    has_int8_down: bool


class Layer(NamedTuple):
    """The checked operands of one linear layer, in the dtype of its input. `operands.layer` makes it."""

    weight: Packed
    bias: Tensor | None
    down: Tensor | None  # [rank, K]. A LoRA branch adds `x @ down.T @ up.T`
    up: Tensor | None  # [N, rank]
    down_int8: Packed | None  # `down` again, for kernels that multiply it by the quantized input
    spec: LayerSpec


class Call(NamedTuple):
    """Layers that share an input, without their tensors: all that decides which kernels run, and their grids."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]  # of x
    layers: tuple[LayerSpec, ...]
    act: str | None = None
    has_prefix: bool = False
    has_residual: bool = False

    @classmethod
    def of(cls, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Call:
        specs = tuple(layer.spec for layer in layers)
        return cls(
            x.device, x.dtype, x.shape, specs, fusion.act, fusion.prefix is not None, fusion.residual is not None
        )

    @property
    def m(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def n(self) -> int:
        return sum(layer.weight.n for layer in self.layers)

    @property
    def k(self) -> int:
        return self.layers[0].weight.k

    @property
    def has_branch(self) -> bool:
        return any(layer.rank for layer in self.layers)

    @property
    def fusions(self) -> set[str]:
        """Those that it asks for, as a `Kernel` declares them."""
        flags = {"prefix": self.has_prefix, "residual": self.has_residual, "branch": self.has_branch}
        return {name for name, is_set in flags.items() if is_set} | ({self.act} if self.act else set())


class Heads(NamedTuple):
    """Queries, keys or values on their way to attention, as [batch, tokens, heads * width]."""

    source: Tensor
    target: Tensor  # it may be the source
    norm_weight: Tensor | None = None  # of an RMSNorm over one head or over all, as its length says. None for values
    eps: float = 0.0


class Rope(NamedTuple):
    table: Tensor  # [batch or 1, tokens, heads or 1, pairs, 2, 2]. Columns past the pairs are not rotated
    split: bool = False  # a pair is a column of each half of the rotated columns, and not two neighbours


class DispatchKey(NamedTuple):
    """What decides whether a backend can run a layer at all."""

    device: torch.device
    dtype: torch.dtype
    rotation: int = 256
    float_scales: bool = False
    bits: int = 6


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


# Runs one `Call`, and returns the outputs of its layers side by side. x has a `row_stride`.
Run = Callable[[Tensor, Sequence[Layer], Fusion], Tensor]


class UnavailableError(RuntimeError):
    """A backend cannot run here. The message is the reason."""


class WrongResultError(UnavailableError):
    """A kernel ran and differs from the reference. Unlike other failures, that will not pass."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)  # on the CPU, triton.cdiv costs microseconds


@lru_cache(maxsize=1024)
def _even_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    outer = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    even = all(above == size * stride for (_, above), (size, stride) in pairwise(outer))
    return 0 if not even or strides[-1] != 1 else outer[-1][1] if outer else shape[-1]


def row_stride(x: Tensor) -> int:
    """Elements from one row to the next, or 0 unless the rows are whole, evenly spaced and aligned to 16 bytes."""
    step = _even_stride(x.shape, x.stride())
    return 0 if (x.data_ptr() | step * x.itemsize) % 16 else step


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
