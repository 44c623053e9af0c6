"""The argument of each kernel. The .cu files get these structs by including "arguments.cuh".

A field that is left out is 0. Empty `__slots__` make a misspelt field an error.
"""

from __future__ import annotations

from ctypes import Structure
from typing import Annotated, Any

from .structs import (
    Bytes,
    BytesOut,
    Float,
    Floats,
    FloatsOut,
    Int,
    Ints,
    Long,
    Scalars,
    ScalarsOut,
    TensorMap,
    Unsigned,
    launch_struct,
)

# The values of `activation`. Each is a constant of the kernels, in capitals.
ACTIVATIONS = ("none", "gelu_tanh", "swiglu", "geglu", "gelu", "silu", "sigmoid_gate", "rms_norm", "layer_norm")
MAX_JOINED = 3  # layers whose weights one GEMM multiplies together


@launch_struct
class Weight(Structure):
    __slots__ = ()
    codes: Bytes
    group_scales: Bytes
    codebook: Floats  # at 3 or 4 bits, or null
    n: Int
    k: Int
    bits: Int
    groups: Int  # in a row
    group_inverse: Unsigned  # ceil(2^31 / units of 16 columns in a group)
    float_scales: Int


@launch_struct
class RowVectors(Structure):
    """A vector for each run of rows: one for all, one for each batch item or frame, or one for each token."""

    __slots__ = ()
    data: Scalars  # or null
    index: Ints  # or null. Each row's vector, where the runs differ in length
    stride: Unsigned
    rows: Unsigned  # that share one


@launch_struct
class Columns(Structure):
    """One layer's share of an output."""

    __slots__ = ()
    scales: Floats
    bias: Scalars  # or null
    first: Int  # its first column. After the first layer, 0 means that there is none


@launch_struct
class Output(Structure):
    __slots__ = ()
    out: ScalarsOut
    residual: Scalars  # laid out like `out`, which it may be. Or null
    gate: RowVectors  # scales what is added to the residual
    row_scales: Floats
    layers: Annotated[Any, "array", Columns * MAX_JOINED]
    m: Int
    n: Int
    k: Int
    stride: Int


@launch_struct
class Branch(Structure):
    __slots__ = ()
    low: Scalars  # x @ down.T
    up: Scalars
    rank: Int  # a multiple of 8, or 0


@launch_struct
class Decoding(Structure):
    __slots__ = ()
    weight: Weight
    decoded: BytesOut
    blocks: Int


@launch_struct
class Input(Structure):
    """A layer's input of m rows and k columns, and the work that makes it from x."""

    __slots__ = ()
    x: Scalars
    prefix: Scalars  # columns that go before those of x, and are not activated
    norm_weight: Scalars  # or null
    norm_bias: Scalars  # or null
    scale: RowVectors  # after a norm: times 1 + scale, plus shift. Or a sigmoid's gate
    shift: RowVectors
    m: Int
    k: Int
    x_stride: Int
    prefix_columns: Int
    activation: Int
    eps: Float


@launch_struct
class PrepareArguments(Structure):
    __slots__ = ()
    decodings: Annotated[Any, "array", Decoding * MAX_JOINED]
    input: Input
    values: BytesOut
    row_scales: FloatsOut
    rotation: Int
    interleave: Int  # for dequant_gemm_wgmma: each 256 columns in the order of its fragments
    row_blocks: Int
    row_share: Unsigned  # of the first blocks, those that take activations, of 2^31
    team_warps: Unsigned  # that share a row
    teams: Int  # in a block


@launch_struct
class GemmMmaArguments(Structure):
    __slots__ = ()
    output: Output
    branch: Branch
    a: Bytes
    b: Bytes


@launch_struct
class GemmWgmmaArguments(Structure):
    __slots__ = ()
    a: TensorMap
    b: TensorMap
    low: TensorMap
    up: TensorMap
    output: Output
    branch_steps: Int


@launch_struct
class DequantGemmArguments(Structure):
    __slots__ = ()
    output: Output
    branch: Branch
    weight: Weight
    values: Bytes


@launch_struct
class DequantGemmWgmmaArguments(Structure):
    __slots__ = ()
    values: TensorMap
    nibbles: TensorMap
    tops: TensorMap
    scales: TensorMap
    output: Output
    group_shift: Int  # log2 of the units in a group


@launch_struct
class GemvLayer(Structure):
    __slots__ = ()
    output: Output
    weight: Weight


@launch_struct
class GemvArguments(Structure):
    __slots__ = ()
    first: GemvLayer
    second: GemvLayer  # it takes the blocks after `first_blocks`
    x: Scalars
    activation: Int  # none or silu
    rotation: Int
    first_blocks: Int
    rows: Int  # of a block


@launch_struct
class Heads(Structure):
    """Queries, keys or values, as [batch, tokens, width]."""

    __slots__ = ()
    source: Scalars
    target: ScalarsOut  # it may be the source
    norm_weight: Scalars
    source_batch_stride: Long
    target_batch_stride: Long
    source_stride: Unsigned
    target_stride: Unsigned
    width: Unsigned  # 0 where there are none
    eps: Float


@launch_struct
class QkRopeArguments(Structure):
    __slots__ = ()
    q: Heads
    k: Heads
    v: Heads
    table: Bytes  # 2 x 2 matrices, or null
    table_batch_stride: Long  # strides count matrices
    table_stride: Unsigned
    table_head_stride: Unsigned
    float_table: Int
    split: Int  # a pair is a column of each half of the rotated columns, and not two neighbours
    rotated_columns: Unsigned  # of a head
    head_width: Unsigned
    norm_whole_rows: Int


@launch_struct
class NormResidualArguments(Structure):
    __slots__ = ()
    out: ScalarsOut
    x: Scalars
    residual: Scalars  # or null
    weight: Scalars
    gate: RowVectors
    width: Int
    eps: Float


@launch_struct
class KroneckerMixArguments(Structure):
    __slots__ = ()
    input: Input
    outer: Scalars  # [outputs, inputs]
    out: ScalarsOut  # [m, outputs, k / inputs]
    outputs: Unsigned
    inputs: Unsigned


@launch_struct
class GatedResidualArguments(Structure):
    __slots__ = ()
    out: ScalarsOut  # it may be x or the residual
    x: Scalars
    residual: Scalars
    gate: RowVectors
    width: Int


@launch_struct
class HeadNormArguments(Structure):
    __slots__ = ()
    out: ScalarsOut  # contiguous
    x: Scalars
    weight: Scalars  # or null
    outer_stride: Long
    middle_stride: Long
    inner_stride: Long
    outer: Unsigned  # the sizes of the dimensions before the last
    middle: Unsigned
    inner: Unsigned
    lanes_log2: Int  # of the threads that share a head
    centred: Int  # a LayerNorm
    eps: Float


@launch_struct
class SearchArguments(Structure):
    __slots__ = ()
    rotated: Floats
    row_scales: Floats
    dither: Floats  # or null
    sums: FloatsOut
    codes: BytesOut  # or null, with group_scales
    group_scales: BytesOut
    n: Int
    k: Int
    group_size: Int
