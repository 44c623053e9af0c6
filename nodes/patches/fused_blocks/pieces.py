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
from ....kernels.types import Heads, Rope, ceil_div, spans
from ...host import compat
from ...layers.linear import W6A8Linear
from ...layers.shared_input import linear, linears

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_SLICED_FROM = 256 << 20  # bytes of a feed-forward part's working memory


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


def up_and_down(ups: Sequence[Any], down: Any, x: Tensor, before: Fusion, after: Fusion) -> Tensor:
    """Two layers with an activation between them. SwiGLU may have one `up` for each half."""
    hidden = linears(ups, x, before)
    if len(hidden) > 1 and type(down) is W6A8Linear:
        hidden = [torch.cat(hidden, dim=-1)]
    elif len(hidden) > 1:  # in place, or a dense layer would need twice the memory that it does in ComfyUI's block
        hidden, after = [nn.functional.silu(hidden[0], inplace=True).mul_(hidden[1])], after._replace(act=None)
    return linear(down, hidden.pop(), after)


def token_slices(x: Tensor, ups: Sequence[Any]) -> list[slice]:
    """Of the rows of x, such that a feed-forward part needs no more memory than attention's q, k and v did."""
    rows, width = x.numel() // x.shape[-1], sum(up.out_features for up in ups)
    needed = rows * width * (x.itemsize + 1)  # with the INT8 copy that the next layer makes
    count = ceil_div(needed, max(3 * x.nbytes, _SLICED_FROM))
    return [slice(0, rows)] if count < 2 else list(spans(rows, ceil_div(rows, 256 * count) * 256))


def feed_forward(
    ups: Sequence[Any], act: str, down: Any, x: Tensor, before: Fusion, gate: Tensor | None = None
) -> Tensor:
    """`x + gate * down(act(up(x)))`, written over x. It works row by row, so slices of tokens give the same result."""
    x, index = x.contiguous(), before.vector_index
    if len(slices := token_slices(x, ups)) == 1:
        return up_and_down(ups, down, x, before, added_to(x, Modulation(gate=gate, vector_index=index), act=act))

    rows = x.view(-1, x.shape[-1])
    if index is None and (vectors := before.scale if gate is None else gate) is not None:
        batches, count = vectors.shape[:2]  # every vector of a block has the same shape
        own = torch.arange(x.shape[1], dtype=torch.int32, device=x.device) // (x.shape[1] // count)
        index = (own + count * torch.arange(batches, dtype=torch.int32, device=x.device)[:, None]).expand(len(x), -1)
        index = index.flatten()
    for span in slices:
        part, part_index = rows[span], None if index is None else index[span]
        after = added_to(part, Modulation(gate=gate, vector_index=part_index), act=act)
        with compat.repeatable_casts((*ups, down)):
            up_and_down(ups, down, part, before._replace(vector_index=part_index), after)
    return x


def clamp_fp16(x: Tensor) -> Tensor:
    """What ComfyUI's blocks do about an overflow in FP16."""
    return x.nan_to_num_(0.0, 65504, -65504) if x.dtype == torch.float16 else x
