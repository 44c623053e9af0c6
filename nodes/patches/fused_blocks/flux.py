"""The blocks of Flux.1, which Flux.2, Chroma and HunyuanVideo use too."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from comfy.ldm.flux import layers as host
from comfy.ldm.flux import math as host_math
from torch import Tensor, nn

from ....kernels import Fusion
from ....kernels.torch_ops import qk_rope
from ....kernels.types import Rope
from ...host.compat import attention_keywords
from ...layers.shared_input import each_output, linear
from .pieces import (
    Modulation,
    NotFusableError,
    added_to,
    by_head,
    clamp_fp16,
    feed_forward,
    heads_of,
    joined_heads,
    normed,
)

_SILU = Fusion("silu")


def _act(module: nn.Module | None) -> str:
    if isinstance(module, nn.GELU) and module.approximate == "tanh":
        return "gelu_tanh"
    if isinstance(module, host.SiLUActivation):
        return "swiglu"
    raise NotFusableError("its feed-forward part has another activation")


def _modulations(modules: list[Any], vec: Tensor) -> list[list[Modulation]]:
    outputs = each_output([module.lin for module in modules], vec[:, None] if vec.dim() == 2 else vec, _SILU)
    vectors = [output.chunk(module.multiplier, dim=-1) for module, output in zip(modules, outputs, strict=True)]
    return [[Modulation(*own[start : start + 3]) for start in range(0, len(own), 3)] for own in vectors]


def _given(modulation: Any) -> Modulation:
    return Modulation(modulation.shift, modulation.scale, modulation.gate)


def _attend(block: Any, qkv: Iterable[Tensor], mask: Tensor | None, options: Any) -> Tensor:
    keywords = attention_keywords(block, options)
    return host_math.optimized_attention(*qkv, block.num_heads, skip_reshape=True, mask=mask, **keywords)


def double_block(
    block: Any, img: Tensor, txt: Tensor, vec: Any, pe: Tensor | None, attn_mask: Tensor | None = None,
    transformer_options: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    act = _act(block.img_mlp._modules.get("1"))
    if block.modulation:
        img_mods, txt_mods = _modulations([block.img_mod, block.txt_mod], vec)
    else:
        img_mods, txt_mods = ([_given(modulation) for modulation in stream] for stream in vec)

    def projected(x: Tensor, norm: Any, attention: Any, modulation: Modulation) -> tuple[Any, Any, Any]:
        qkv = linear(attention.qkv, x, normed(norm, x, modulation))
        return qkv.chunk(3, dim=-1), attention.norm.query_norm, attention.norm.key_norm

    # The image goes first, so that the GPU has work while the host launches the text's.
    streams = [projected(img, block.img_norm1, block.img_attn, img_mods[0])]
    streams.insert(0, projected(txt, block.txt_norm1, block.txt_attn, txt_mods[0]))
    qkv = joined_heads(streams, img.shape[2] // block.num_heads, pe)
    del streams
    attended = _attend(block, qkv, attn_mask, transformer_options)
    del qkv

    img = linear(block.img_attn.proj, attended[:, txt.shape[1] :], added_to(img, img_mods[0]))
    txt = linear(block.txt_attn.proj, attended[:, : txt.shape[1]], added_to(txt, txt_mods[0]))
    del attended

    def mixed(x: Tensor, norm: Any, mlp: Any, modulation: Modulation) -> Tensor:
        return feed_forward([mlp[0]], act, mlp[2], x, normed(norm, x, modulation), modulation.gate)

    img = mixed(img, block.img_norm2, block.img_mlp, img_mods[1])
    return img, clamp_fp16(mixed(txt, block.txt_norm2, block.txt_mlp, txt_mods[1]))


def single_block(
    block: Any, x: Tensor, vec: Any, pe: Tensor | None, attn_mask: Tensor | None = None, transformer_options: Any = None
) -> Tensor:
    if transformer_options.get("chunk_tokens") and transformer_options.get("chunked_attention_override"):
        raise NotFusableError("another node's attention takes their tokens in chunks")
    act, width = _act(block.mlp_act), x.shape[2]
    modulation = _modulations([block.modulation], vec)[0][0] if block.modulation else _given(vec)
    projected = linear(block.linear1, x, normed(block.pre_norm, x, modulation))
    q, k, v, mlp = projected.split_with_sizes([width, width, width, projected.shape[2] - 3 * width], -1)

    head_width, rope = width // block.num_heads, None if pe is None else Rope(pe[:, :, : x.shape[1]].transpose(1, 2))
    qk_rope(heads_of(q, block.norm.query_norm), heads_of(k, block.norm.key_norm), None, head_width, rope)
    qkv = (by_head(part, head_width) for part in (q, k, v))
    attended = _attend(block, qkv, attn_mask, transformer_options)
    return clamp_fp16(linear(block.linear2, mlp, added_to(x, modulation, act=act, prefix=attended)))
