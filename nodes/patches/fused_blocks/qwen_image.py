"""The block of Qwen-Image and Qwen-Image-Edit."""

from __future__ import annotations

from typing import Any

from comfy.ldm.qwen_image import model as host
from torch import Tensor

from ....kernels import Fusion
from ...host.compat import attention_keywords
from ...layers.shared_input import each_output, linear
from .pieces import Modulation, added_to, feed_forward, index_of_runs, joined_heads, normed


def _modulations(vectors: Tensor, index: Tensor | None) -> tuple[Modulation, Modulation]:
    parts = vectors[:, None].chunk(6, dim=-1)
    return Modulation(parts[0], parts[1], parts[2], index), Modulation(parts[3], parts[4], parts[5], index)


def block(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, encoder_hidden_states_mask: Tensor | None,
    temb: Tensor, image_rotary_emb: Tensor, timestep_zero_index: int | None = None, transformer_options: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    img, txt, attention = hidden_states, encoder_hidden_states, block.attn
    (batch, img_tokens, _), txt_tokens, index = img.shape, txt.shape[1], None
    if timestep_zero_index is not None:  # reference images take the second half of the batch of modulations
        own, references = timestep_zero_index, img_tokens - timestep_zero_index
        runs = tuple(run for item in range(batch) for run in ((item, own), (batch + item, references)))
        index = index_of_runs(runs, img.device)
    img_vectors, txt_vectors = each_output([block.img_mod[1], block.txt_mod[1]], temb, Fusion("silu"))
    img_mods, txt_mods = _modulations(img_vectors, index), _modulations(txt_vectors[:batch], None)

    txt_layers = attention.add_q_proj, attention.add_k_proj, attention.add_v_proj
    img_layers = attention.to_q, attention.to_k, attention.to_v
    img_qkv = each_output(img_layers, img, normed(block.img_norm1, img, img_mods[0]))
    txt_qkv = each_output(txt_layers, txt, normed(block.txt_norm1, txt, txt_mods[0]))
    streams = [(txt_qkv, attention.norm_added_q, attention.norm_added_k), (img_qkv, attention.norm_q, attention.norm_k)]
    qkv = joined_heads(streams, attention.dim_head, image_rotary_emb)
    del streams, img_qkv, txt_qkv
    mask = None
    if encoder_hidden_states_mask is not None:
        mask = img.new_zeros(batch, 1, txt_tokens + img_tokens)
        mask[:, 0, :txt_tokens] = encoder_hidden_states_mask
    attended = host.optimized_attention_masked(
        *qkv, attention.heads, mask, skip_reshape=True, **attention_keywords(attention, transformer_options)
    )
    del qkv

    img = linear(attention.to_out[0], attended[:, txt_tokens:], added_to(img, img_mods[0], in_place=False))
    txt = linear(attention.to_add_out, attended[:, :txt_tokens], added_to(txt, txt_mods[0], in_place=False))
    del attended

    def mixed(x: Tensor, norm: Any, mlp: Any, modulation: Modulation) -> Tensor:
        return feed_forward([mlp.net[0].proj], "gelu_tanh", mlp.net[2], x, normed(norm, x, modulation), modulation.gate)

    return mixed(txt, block.txt_norm2, block.txt_mlp, txt_mods[1]), mixed(
        img, block.img_norm2, block.img_mlp, img_mods[1]
    )
