"""The block of Wan 2.1 and 2.2."""

from __future__ import annotations

from typing import Any

import comfy.model_management
from comfy.ldm.wan import model as host
from torch import Tensor, nn

from ....kernels import Fusion
from ....kernels.torch_ops import PLAIN, qk_rope
from ....kernels.types import Rope, ceil_div
from ...host.compat import attention_keywords
from ...layers.shared_input import each_output, linear
from .pieces import Modulation, added_to, feed_forward, heads_of, index_of_runs, normed, normed_queries


def _modulations(block: Any, x: Tensor, e: Tensor) -> tuple[Modulation, Modulation]:
    """`e` is [batch, 6, width], or [batch, frames, 6, width]."""
    table = comfy.model_management.cast_to(block.modulation, dtype=x.dtype, device=x.device)
    vectors = (table + (e if e.dim() == 4 else e[:, None])).unbind(2)
    (batches, frames, _), tokens, index = vectors[0].shape, x.shape[1], None
    if tokens % frames:  # the last frames are then short
        length = ceil_div(tokens, frames)
        lengths = [max(min(length, tokens - frame * length), 0) for frame in range(frames)]
        runs = tuple(
            (item % batches * frames + frame, lengths[frame]) for item in range(len(x)) for frame in range(frames)
        )
        index = index_of_runs(runs, x.device)
    return Modulation(*vectors[:3])._replace(vector_index=index), Modulation(*vectors[3:])._replace(vector_index=index)


def _self_attention(attention: Any, x: Tensor, before: Fusion, freqs: Tensor, options: Any) -> Tensor:
    q, k, v = each_output([attention.q, attention.k, attention.v], x, before)
    qk_rope(heads_of(q, attention.norm_q), heads_of(k, attention.norm_k), None, attention.head_dim, Rope(freqs))
    return host.optimized_attention(q, k, v, heads=attention.num_heads, **attention_keywords(attention, options))


def _cross_attention(
    attention: Any, x: Tensor, before: Fusion, context: Tensor, image_tokens: int | None, options: Any
) -> Tensor:
    q = normed_queries(linear(attention.q, x, before), attention.norm_q)
    keywords = attention_keywords(attention, options)

    def attend(tokens: Tensor, to_k: Any, to_v: Any, norm: Any, **flags: bool) -> Tensor:
        k, v = each_output([to_k, to_v], tokens)
        return host.optimized_attention(q, norm(k), v, heads=attention.num_heads, **keywords, **flags)

    if not isinstance(attention, host.WanI2VCrossAttention):
        return attend(context, attention.k, attention.v, attention.norm_k)
    image = context[:, :image_tokens], attention.k_img, attention.v_img, attention.norm_k_img
    from_image = attend(*image, low_precision_attention=False)
    return attend(context[:, image_tokens:], attention.k, attention.v, attention.norm_k) + from_image


def block(
    block: Any, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor, context_img_len: int | None = 257,
    transformer_options: Any = None,
) -> Tensor:  # fmt: skip
    first, second = _modulations(block, x, e)
    given, x = x, x.contiguous()
    attended = _self_attention(block.self_attn, x, normed(block.norm1, x, first), freqs, transformer_options)
    x = linear(block.self_attn.o, attended, added_to(x, first, in_place=x is not given))
    del attended

    before = PLAIN if isinstance(block.norm3, nn.Identity) else normed(block.norm3, x)
    attended = _cross_attention(block.cross_attn, x, before, context, context_img_len, transformer_options)
    x = linear(block.cross_attn.o, attended, added_to(x))
    del attended
    return feed_forward([block.ffn[0]], "gelu_tanh", block.ffn[2], x, normed(block.norm2, x, second), second.gate)
