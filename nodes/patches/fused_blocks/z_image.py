"""The block of Z-Image and Lumina. It norms the outputs of attention and of its feed-forward part too."""

from __future__ import annotations

from typing import Any

import torch
from comfy.ldm.lumina import model as host
from torch import Tensor, nn

from ....kernels import Fusion
from ....kernels.torch_ops import norm_residual, qk_rope
from ....kernels.types import HEAD_WIDTHS, Rope
from ...host.compat import attention_keywords
from ...layers.feed_forward import up_and_down
from ...layers.shared_input import each_output, linear
from .pieces import (
    UNMODULATED,
    Modulation,
    NotFusableError,
    by_head,
    clamp_fp16,
    heads_of,
    norm_parameters,
    normed,
)

_SWIGLU = Fusion("swiglu")


def _attend(attention: Any, x: Tensor, before: Fusion, mask: Tensor | None, table: Tensor, options: Any) -> Tensor:
    heads, shared_heads, head_width = attention.n_local_heads, attention.n_local_kv_heads, attention.head_dim
    widths = [count * head_width for count in (heads, shared_heads, shared_heads)]
    q, k, v = linear(attention.qkv, x, before).split_with_sizes(widths, -1)
    qk_rope(heads_of(q, attention.q_norm), heads_of(k, attention.k_norm), None, head_width, Rope(table))
    q, k, v = (by_head(part, head_width) for part in (q, k, v))
    if shared_heads != heads:
        k, v = (part.repeat_interleave(heads // shared_heads, dim=1) for part in (k, v))
    keywords = attention_keywords(attention, options)
    return host.optimized_attention_masked(q, k, v, heads, mask, skip_reshape=True, **keywords)


def _mix(mlp: Any, x: Tensor, before: Fusion) -> Tensor:
    if x.dtype != torch.float16:
        return up_and_down([mlp.w1, mlp.w3], mlp.w2, x, before, _SWIGLU)
    gate, up = each_output([mlp.w1, mlp.w3], x, before)  # the kernels' SwiGLU has no clamp
    return linear(mlp.w2, clamp_fp16(nn.functional.silu(gate, inplace=True).mul_(up)))


def _add_normed(x: Tensor, update: Tensor, norm: Any, modulation: Modulation) -> Tensor:
    weight, _, eps = norm_parameters(norm, x)
    assert weight is not None
    return norm_residual(update, weight, eps, x, modulation.gate)


def block(
    block: Any, x: Tensor, x_mask: Tensor | None, freqs_cis: Tensor, adaln_input: Tensor | None = None,
    transformer_options: Any = None,
) -> Tensor:  # fmt: skip
    if block.head_dim not in HEAD_WIDTHS:
        raise NotFusableError(f"the pack has no kernel for heads of width {block.head_dim}")
    first = second = UNMODULATED
    if block.modulation:
        vectors = block.adaLN_modulation(adaln_input).view(len(x), 2, 2, 1, -1)  # each half: a scale and a gate
        first, second = map(
            Modulation, (None, None), vectors[:, :, 0].unbind(1), torch.tanh(vectors[:, :, 1]).unbind(1)
        )

    attention = block.attention
    attended = _attend(attention, x, normed(block.attention_norm1, x, first), x_mask, freqs_cis, transformer_options)
    x = _add_normed(x, clamp_fp16(linear(attention.out, attended)), block.attention_norm2, first)
    del attended
    mixed = _mix(block.feed_forward, x, normed(block.ffn_norm1, x, second))
    return _add_normed(x, clamp_fp16(mixed) if block.modulation else mixed, block.ffn_norm2, second)
