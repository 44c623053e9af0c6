"""The blocks of LTX-Video, and of LTX-2 with its stream of audio."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor

from ....kernels import Fusion
from ....kernels.torch_ops import PLAIN, qk_rope
from ....kernels.types import Rope
from ...host.compat import attention_keywords
from ...layers.shared_input import each_output, linear
from .pieces import Modulation, NotFusableError, added_to, feed_forward, heads_of, normed_queries

_EPS = 1e-6  # of its norms, which have no module


def _normed(modulation: Modulation) -> Fusion:
    return Fusion("rms_norm", None, _EPS, scale=modulation.scale, shift=modulation.shift)


def _require_plain_attention(mask: Any, options: Any) -> None:
    if options.get("stg_skip_self_attn") or not (mask is None or isinstance(mask, Tensor)):
        raise NotFusableError("a guide changes its self-attention")


def _require_prompt_timestep(block: Any, prompt_timestep: Tensor | None) -> None:
    if block.cross_attention_adaln and prompt_timestep is None:
        raise NotFusableError("its text is modulated without a timestep")


def _attend(
    attention: Any, x: Tensor, before: Fusion, modulation: Modulation, options: Any, mask: Tensor | None = None,
    pe: Any = None, context: tuple[Tensor, Fusion] | None = None, context_pe: Any = None,
) -> Tensor:  # fmt: skip
    """Add its gated output to x. `context` is the stream of keys and values, with the work before their layers."""
    width, rope = attention.dim_head, None if pe is None else Rope(*pe)
    if context is None:
        q, k, v = each_output([attention.to_q, attention.to_k, attention.to_v], x, before)
        qk_rope(heads_of(q, attention.q_norm), heads_of(k, attention.k_norm), None, width, rope)
    else:
        q, (k, v) = linear(attention.to_q, x, before), each_output([attention.to_k, attention.to_v], *context)
        if rope is None:
            q = normed_queries(q, attention.q_norm)
        else:
            qk_rope(heads_of(q, attention.q_norm), None, None, width, rope)
        qk_rope(heads_of(k, attention.k_norm), None, None, width, rope if context_pe is None else Rope(*context_pe))
    attended = comfy.ldm.modules.attention.optimized_attention(
        q,
        k,
        v,
        attention.heads,
        mask=mask,
        attn_precision=attention.attn_precision,
        **attention_keywords(attention, options),
    )
    del q, k, v

    if attention.to_gate_logits is not None:
        gates = 2 * torch.sigmoid(linear(attention.to_gate_logits, x, before))
        attended = (attended.unflatten(2, (-1, width)) * gates[..., None]).flatten(2)
    return linear(attention.to_out[0], attended, added_to(x, modulation))


def _attend_to_text(
    attention: Any, x: Tensor, text: Tensor, modulation: Modulation | None, prompt_table: Tensor | None,
    prompt_timestep: Tensor | None, mask: Tensor | None, options: Any, unmodulated: Fusion,
) -> Tensor:  # fmt: skip
    if modulation is None:
        return _attend(attention, x, unmodulated, Modulation(), options, mask, context=(text, PLAIN))
    assert prompt_table is not None and prompt_timestep is not None
    shift, scale = (prompt_table.to(x) + prompt_timestep.reshape(len(x), prompt_timestep.shape[1], 2, -1)).unbind(2)
    text = torch.addcmul(shift, text, 1 + scale)
    return _attend(attention, x, _normed(modulation), modulation, options, mask, context=(text, PLAIN))


def _mix(mlp: Any, x: Tensor, modulation: Modulation) -> Tensor:
    return feed_forward([mlp.net[0].proj], "gelu_tanh", mlp.net[2], x, _normed(modulation), modulation.gate)


def video_block(
    block: Any, x: Tensor, context: Tensor, attention_mask: Tensor | None = None, *, timestep: Tensor, pe: Any = None,
    transformer_options: Any = None, self_attention_mask: Any = None, prompt_timestep: Tensor | None = None,
) -> Tensor:  # fmt: skip
    _require_plain_attention(self_attention_mask, transformer_options)
    _require_prompt_timestep(block, prompt_timestep)
    table = block.scale_shift_table.to(x)
    vectors = timestep.reshape(len(x), timestep.shape[1], len(table), -1)

    def modulation(start: int) -> Modulation:  # one at a time, as each may be three times as large as x
        return Modulation(*(table[start : start + 3] + vectors[:, :, start : start + 3]).unbind(2))

    first = modulation(0)
    x = _attend(block.attn1, x, _normed(first), first, transformer_options, self_attention_mask, pe)
    del first
    for_text, prompt_table = (
        (modulation(6), block.prompt_scale_shift_table) if block.cross_attention_adaln else (None, None)
    )
    x = _attend_to_text(
        block.attn2, x, context, for_text, prompt_table, prompt_timestep, attention_mask, transformer_options, PLAIN
    )
    del for_text
    return _mix(block.ff, x, modulation(3))


def audio_video_block(
    block: Any, x: Sequence[Tensor], v_context: Tensor, a_context: Tensor, attention_mask: Tensor | None = None,
    v_timestep: Any = None, a_timestep: Any = None, v_pe: Any = None, a_pe: Any = None, v_cross_pe: Any = None,
    a_cross_pe: Any = None, v_cross_scale_shift_timestep: Any = None, a_cross_scale_shift_timestep: Any = None,
    v_cross_gate_timestep: Any = None, a_cross_gate_timestep: Any = None, transformer_options: Any = None,
    self_attention_mask: Any = None, v_prompt_timestep: Tensor | None = None, a_prompt_timestep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (video, audio), options = x, transformer_options
    _require_plain_attention(self_attention_mask, options)
    runs_video, runs_audio = options.get("run_vx", True), options.get("run_ax", True) and audio.numel() > 0
    if runs_video:
        _require_prompt_timestep(block, v_prompt_timestep)
    if runs_audio:
        _require_prompt_timestep(block, a_prompt_timestep)

    def vectors(table: Tensor, timestep: Any, start: int, count: int) -> Sequence[Tensor]:
        return block.get_ada_values(table, len(video), timestep, slice(start, start + count))

    def attend_within(
        x: Tensor, prefix: str, timestep: Any, pe: Any, mask: Any, text: Tensor, prompt_timestep: Any
    ) -> Tensor:
        table, prompt_table = (getattr(block, f"{prefix}{name}scale_shift_table", None) for name in ("", "prompt_"))
        assert table is not None
        modulation = Modulation(*vectors(table, timestep, 0, 3))
        x = _attend(getattr(block, f"{prefix}attn1"), x, _normed(modulation), modulation, options, mask, pe)
        del modulation
        for_text = Modulation(*vectors(table, timestep, 6, 3)) if block.cross_attention_adaln else None
        attention, unmodulated = getattr(block, f"{prefix}attn2"), _normed(Modulation())
        return _attend_to_text(
            attention, x, text, for_text, prompt_table, prompt_timestep, attention_mask, options, unmodulated
        )

    def across(table: Tensor, timestep: Any, start: int) -> Fusion:
        scale, shift = vectors(table[:4], timestep, start, 2)
        return _normed(Modulation(shift, scale))

    if runs_video:
        video = attend_within(video, "", v_timestep, v_pe, self_attention_mask, v_context, v_prompt_timestep)
    if runs_audio:
        audio = attend_within(audio, "audio_", a_timestep, a_pe, None, a_context, a_prompt_timestep)

    of_video = block.scale_shift_table_a2v_ca_video, v_cross_scale_shift_timestep
    of_audio = block.scale_shift_table_a2v_ca_audio, a_cross_scale_shift_timestep
    if runs_video and audio.numel() and options.get("a2v_cross_attn", True):
        gate = Modulation(gate=vectors(of_video[0][4:], v_cross_gate_timestep, 0, 1)[0])
        before, context = across(*of_video, 0), (audio, across(*of_audio, 0))
        video = _attend(block.audio_to_video_attn, video, before, gate, options, None, v_cross_pe, context, a_cross_pe)
        del gate, before, context
    if runs_audio and options.get("v2a_cross_attn", True):
        gate = Modulation(gate=vectors(of_audio[0][4:], a_cross_gate_timestep, 0, 1)[0])
        before, context = across(*of_audio, 2), (video, across(*of_video, 2))
        audio = _attend(block.video_to_audio_attn, audio, before, gate, options, None, a_cross_pe, context, v_cross_pe)
        del gate, before, context

    if runs_video:
        video = _mix(block.ff, video, Modulation(*vectors(block.scale_shift_table, v_timestep, 3, 3)))
    if runs_audio:
        audio = _mix(block.audio_ff, audio, Modulation(*vectors(block.audio_scale_shift_table, a_timestep, 3, 3)))
    return video, audio
