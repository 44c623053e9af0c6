"""The transformer block in the UNet of SDXL and its elders.

These layers are so small that the host's time decides, so children are read straight from `_modules`.
"""

from __future__ import annotations

from typing import Any

from comfy.ldm.modules import attention as host
from torch import Tensor

from ...host.compat import attention_keywords
from ...layers.shared_input import each_output, linear
from .pieces import NotFusableError, added_to, feed_forward, normed


def block(block: Any, x: Tensor, context: Tensor | None = None, transformer_options: Any = None) -> Tensor:
    children = block._modules
    up, _, down = children["ff"]._modules["net"]._modules.values()
    is_usual = not (block.ff_in or block.disable_self_attn or block.switch_temporal_ca_to_sa) and "attn2" in children
    if context is None or not (is_usual and isinstance(up, host.GEGLU)):
        raise NotFusableError("it is a temporal block, or has no cross-attention")

    def attend(attention: Any, *qkv: Tensor) -> Tensor:
        keywords = attention_keywords(attention, transformer_options)
        return host.optimized_attention(*qkv, block.n_heads, attn_precision=block.attn_precision, **keywords)

    layers = children["attn1"]._modules
    qkv = each_output((layers["to_q"], layers["to_k"], layers["to_v"]), x, normed(children["norm1"], x))
    attended = attend(children["attn1"], *qkv)
    del qkv
    x = linear(layers["to_out"]._modules["0"], attended, added_to(x, in_place=False))

    layers = children["attn2"]._modules
    q = linear(layers["to_q"], x, normed(children["norm2"], x))
    attended = attend(children["attn2"], q, *each_output((layers["to_k"], layers["to_v"]), context))
    x = linear(layers["to_out"]._modules["0"], attended, added_to(x))
    del q, attended
    return feed_forward((up._modules["proj"],), "geglu", down, x, normed(children["norm3"], x))
