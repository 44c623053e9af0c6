"""The block of MiniMax-H3. Its one stream has no batch, and runs of text, audio and video tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy.ldm.minimax import model as host
from torch import Tensor

from ....kernels import Fusion
from ....kernels.torch_ops import qk_rope
from ....kernels.types import Rope
from ...host.compat import attention_keywords
from ...layers.shared_input import linear
from .pieces import Modulation, NotFusableError, added_to, by_head, feed_forward, heads_of, index_of_runs, normed

# The start and stop of a run of tokens, and its modulation vector. Under a mask, newer hosts name one for each token.
Segment = tuple[int, int, int | Tensor]


def _index(segments: list[Segment], x: Tensor) -> Tensor:
    starts, stops, _ = zip(*segments, strict=True)
    if starts != (0, *stops[:-1]) or stops[-1] != len(x):
        raise NotFusableError("its tokens are not modulated in whole runs")
    runs = tuple((0 if isinstance(row, Tensor) else row, stop - start) for start, stop, row in segments)
    index = index_of_runs(runs, x.device)
    for start, stop, row in segments:
        if isinstance(row, Tensor):
            index = index.slice_scatter(row.to(index), 0, start, stop)
    return index


def _attend(attention: Any, x: Tensor, before: Fusion, table: Tensor | None, options: Any) -> Tensor:
    q, k, v = linear(attention.qkv_proj, x, before)[None].chunk(3, dim=-1)
    rope = None if table is None else Rope(table, split=True)
    qk_rope(heads_of(q, attention.q_norm), heads_of(k, attention.k_norm), None, attention.head_dim, rope)
    qkv = (by_head(part, attention.head_dim) for part in (q, k, v))
    keywords = attention_keywords(attention, options)
    return host.optimized_attention(*qkv, attention.heads, mask=None, skip_reshape=True, **keywords)[0]


def block(
    block: Any, x: Tensor, t_emb: Tensor, mod_segments: list[Segment], rope_freqs: Tensor | None,
    transformer_options: Any = None, attention: Callable[..., Tensor] | None = None,
) -> Tensor:  # fmt: skip
    index, vectors = _index(mod_segments, x), block.adaln_proj(t_emb)
    first, second = (Modulation(*vectors[start : start + 3])._replace(vector_index=index) for start in (0, 3))
    if attention is None:
        attended = _attend(block.attn, x, normed(block.norm1, x, first), rope_freqs, transformer_options)
        x = linear(block.attn.out_proj, attended, added_to(x, first))
    else:  # a sparse attention calls the layers itself. ComfyUI's functions modulate in place, which spares memory
        modulated = host._mod_scale_shift(block.norm1(x), first.shift, first.scale, mod_segments)
        attended = attention(modulated, rope_freqs=rope_freqs, transformer_options=transformer_options)
        del modulated
        x = host._mod_gate(x, first.gate, attended, mod_segments)
    del attended
    return feed_forward([block.mlp.fc1], "swiglu", block.mlp.fc2, x, normed(block.norm2, x, second), second.gate)
