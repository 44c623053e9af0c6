"""The parts that fused blocks are made of. Streams of tokens are [batch, tokens, width]."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor, nn

from ....kernels import Fusion
from ....kernels.torch_ops import norm_residual, qk_rope
from ....kernels.types import Heads, Rope
from ...host import compat
from ...layers.feed_forward import feed_forward_in_slices, token_slices, up_and_down

_FLOAT32_EPS = torch.finfo(torch.float32).eps


class NotFusableError(Exception):
    """The call needs ComfyUI's block. It is raised before any input is changed, and the message is the reason."""


class UnfitPartError(Exception):
    """A part of the block needs ComfyUI's code. An input may be changed by then, so only a trial recovers from it."""


class Modulation(NamedTuple):
    """Each is a vector for every batch item, frame or token, or a table of the vectors that `vector_index` names."""

    shift: Tensor | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None
    vector_index: Tensor | None = None


UNMODULATED = Modulation()


@lru_cache(maxsize=16)
def index_of_runs(runs: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """A `Modulation.vector_index`, from the vector and the length of each run of rows."""
    vectors, lengths = torch.tensor(runs, dtype=torch.int32, device="cpu").unbind(1)
    with compat.outliving_the_block():
        return vectors.repeat_interleave(lengths).to(device)


def norm_parameters(norm: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None, float]:
    """The weight, the bias and eps, as the norm itself would use them on x."""
    parameters, eps = norm._parameters, _FLOAT32_EPS if norm.eps is None else norm.eps
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if weight is None or (weight.device == x.device and not (norm.weight_function or norm.bias_function)):
        return weight, bias, eps
    with comfy.ops.CastBiasWeightContext(norm, x, offloadable=True) as (weight, bias):
        return weight.clone(), bias if bias is None else bias.clone(), eps  # the next layer takes their buffer


def normed(norm: Any, x: Tensor, modulation: Modulation = UNMODULATED) -> Fusion:
    """The work before a layer that reads x through a LayerNorm or an RMSNorm, and then a modulation."""
    weight, bias, eps = norm_parameters(norm, x)
    act = "layer_norm" if isinstance(norm, nn.LayerNorm) else "rms_norm"
    shift, scale, _, index = modulation
    return Fusion(act, weight, eps, act_bias=bias, scale=scale, shift=shift, vector_index=index)


def added_to(
    x: Tensor,
    modulation: Modulation = UNMODULATED,
    in_place: bool = True,
    act: str | None = None,
    prefix: Tensor | None = None,
) -> Fusion:
    """The work around a layer whose output is gated and added to the stream x."""
    in_place = in_place and x.is_contiguous()
    return Fusion(
        act, None, 0.0, x, modulation.gate, prefix=prefix, in_place=in_place, vector_index=modulation.vector_index
    )


def heads_of(source: Tensor, norm: Any, target: Tensor | None = None) -> Heads:
    """Queries or keys on their way through `norm`. Without a target, they stay where they are."""
    if not isinstance(norm, nn.RMSNorm) or norm._parameters["weight"] is None:
        raise UnfitPartError("its queries and keys have no RMSNorm")
    weight, _, eps = norm_parameters(norm, source)
    return Heads(source, source if target is None else target, weight, eps)


def normed_queries(q: Tensor, norm: Any) -> Tensor:
    """Those that are not rotated, through an RMSNorm over all heads. They may be written over q."""
    _, _, weight, eps = heads_of(q, norm)
    assert weight is not None
    return norm_residual(q, weight, eps, None)


def by_head(x: Tensor, head_width: int) -> Tensor:
    """As [batch, heads, tokens, head width]."""
    return x.unflatten(2, (-1, head_width)).transpose(1, 2)


def joined_heads(
    streams: Sequence[tuple[Sequence[Tensor], Any, Any]], head_width: int, table: Tensor | None
) -> list[Tensor]:
    """q, k and v by head, with the tokens of all streams one after another, normed and rotated.

    A stream is its q, k and v, and the norms of the first two. `table` is [batch, 1, tokens, pairs, 2, 2].
    """
    first = streams[0][0][0]
    batch, _, width = first.shape
    joined = first.new_empty(3, batch, sum(qkv[0].shape[1] for qkv, _, _ in streams), width)
    start = 0
    for (q, k, v), q_norm, k_norm in streams:
        tokens = slice(start, start := start + q.shape[1])
        q_out, k_out, v_out = joined[:, :, tokens]
        rope = None if table is None else Rope(table[:, :, tokens].transpose(1, 2))
        qk_rope(heads_of(q, q_norm, q_out), heads_of(k, k_norm, k_out), Heads(v, v_out), head_width, rope)
    return list(joined.unflatten(3, (-1, head_width)).transpose(2, 3))


def feed_forward(
    ups: Sequence[Any], act: str, down: Any, x: Tensor, before: Fusion, gate: Tensor | None = None
) -> Tensor:
    """`x + gate * down(act(up(x)))`, written over x."""
    x = x.contiguous()
    after = added_to(x, Modulation(gate=gate, vector_index=before.vector_index), act=act)
    if len(slices := token_slices(x.shape[:-1].numel(), x.itemsize, ups)) == 1:
        return up_and_down(ups, down, x, before, after)
    return feed_forward_in_slices(ups, down, x, before, after, slices)


def clamp_fp16(x: Tensor) -> Tensor:
    """What ComfyUI's blocks do about an overflow in FP16."""
    return x.nan_to_num_(0.0, 65504, -65504) if x.dtype == torch.float16 else x
