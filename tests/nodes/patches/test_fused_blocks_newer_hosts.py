"""Blocks stay fused under what newer versions of ComfyUI add to them, put into this one piece by piece."""

import types
import weakref
from functools import partial

import pytest
import torch
from support import DEVICE, needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.ldm.flux.layers
import comfy.ldm.minimax.model
import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.ops
from family_support import packed, predict
from host_support import load, memory_compiler
from parity_support import FLOAT32_TOLERANCE, Pair

from comfy_w6a8.kernels import Fusion
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.nodes.patches import attention
from comfy_w6a8.nodes.patches.fused_blocks import pieces, trial
from testbed.families import FAMILIES

pytestmark = pytest.mark.usefixtures("folders")

# The parts of a block that call attention, in the order of their calls.
CALLERS = {
    "flux1": ["double_blocks.0", "single_blocks.0"],
    "qwen_image": ["transformer_blocks.0.attn"],
    "z_image": ["layers.0.attention"],
    "wan_i2v": ["blocks.0.self_attn", "blocks.0.cross_attn", "blocks.0.cross_attn"],
    "ltx": ["transformer_blocks.0.attn1", "transformer_blocks.0.attn2"],
    "minimax_h3": ["blocks.0.attn"],
    "sdxl": ["middle_block.1.transformer_blocks.0.attn1", "middle_block.1.transformer_blocks.0.attn2"],
}


class Setting(torch.nn.Module):
    """Has the fields of ComfyAttention."""

    __module__ = "comfy.ldm.modules.attention"

    def __init__(self, config=None, function=None):
        super().__init__()
        self.config, self.function = config, function


def with_settings(name):
    model = packed(name)
    for caller in CALLERS[name]:
        model.get_model_object(f"diffusion_model.{caller}").comfy_attention = Setting(caller)
    take_over(model)
    return model


def settings_passed(name, model):
    seen = []

    def override(function, *args, preferred_attention=None, **kwargs):
        seen.extend([preferred_attention.config] if preferred_attention else [])
        return function(*args, **kwargs)

    predict(name, model, optimized_attention_override=override)
    return seen


@pytest.mark.parametrize("name", CALLERS)
def test_the_attention_that_a_file_or_a_lora_names_reaches_its_call(name):
    model, (first, *others) = with_settings(name), CALLERS[name]
    assert settings_passed(name, model) == [first, *others]

    with_lora = model.clone()
    with_lora.add_object_patch(f"diffusion_model.{first}.comfy_attention", Setting("of the LoRA"))
    assert settings_passed(name, with_lora) == ["of the LoRA", *others]
    assert model.model.w6a8_ledger.written and not any(model.model.w6a8_ledger.traced)


def test_the_attention_input_gives_way_to_a_lora_that_has_settings_only():
    attention.choose_attention(model := with_settings("flux1"))
    with_lora = model.clone()
    with_lora.add_object_patch("diffusion_model.single_blocks.0.comfy_attention", Setting("int8", print))
    for subject, stands_aside in ((model, False), (with_lora, True), (model, False)):
        predict("flux1", subject, wrappers=subject.wrappers)
        assert ("names its own" in attention.chooser_of(subject).stood_aside) == stands_aside


def test_tokens_in_chunks_are_fused_unless_an_attention_node_takes_the_chunks():
    model = packed("flux1")
    predict("flux1", model, chunk_tokens=True)
    assert not any(model.model.w6a8_ledger.traced)
    predict("flux1", model, chunk_tokens=True, chunked_attention_override=print)
    assert model.model.w6a8_ledger.traced == {"another node's attention takes their tokens in chunks": 1}


def test_minimax_under_a_mask_has_a_modulation_for_each_token():
    model, unfused = packed("minimax_h3"), packed("minimax_h3", fused=False)
    x, t_emb = torch.randn(12, 256).to(DEVICE, torch.bfloat16), torch.randn(2, 128).to(DEVICE, torch.bfloat16)
    rows = torch.tensor([0, 3, 3, 0, 3, 0, 0, 3], device=DEVICE)

    def update(subject, segments):
        load(subject)
        return subject.model.diffusion_model.blocks[0](x.clone(), t_emb, segments, None) - x

    plain = update(model, [(0, 4, 1), (4, 12, 0)])
    expected = update(unfused, [(0, 4, 1), *((4 + i, 5 + i, row) for i, row in enumerate(rows.tolist()))])
    assert relative_error(update(model, [(0, 4, 1), (4, 12, rows)]), expected) < 0.1 * relative_error(plain, expected)
    assert torch.equal(update(model, [(0, 4, 1), (4, 12, 0)]), plain)  # the cached index is as it was
    assert not any(model.model.w6a8_ledger.traced)


@pytest.fixture
def newer_minimax(monkeypatch):
    """Its block takes `attention`, which runs in the place of its own, and an argument that no host has yet."""
    host = comfy.ldm.minimax.model
    stock = host.DiTBlock.forward

    def newer(self, x, t_emb, mod_segments, rope_freqs, transformer_options=None, attention=None, unheard_of=None):
        parts = types.SimpleNamespace(**self._modules | {"attn": attention or self.attn})
        return stock(parts, x, t_emb, mod_segments, rope_freqs, transformer_options or {})

    monkeypatch.setitem(globals(), "__name__", host.__name__)  # as if ComfyUI had written it
    monkeypatch.setattr(host.DiTBlock, "forward", newer)


@pytest.mark.usefixtures("newer_minimax")
def test_a_new_argument_that_is_none_keeps_a_block_fused():
    load(model := packed("minimax_h3"))
    x, t_emb = torch.randn(4, 256).to(DEVICE, torch.bfloat16), torch.randn(1, 128).to(DEVICE, torch.bfloat16)
    for given in (None, 1):
        model.model.diffusion_model.blocks[0](x, t_emb, [(0, 4, 0)], None, unheard_of=given)
    ledger = model.model.w6a8_ledger
    assert ledger.written == 1 and list(ledger.traced) == ["they are given unheard_of"]


@pytest.mark.usefixtures("newer_minimax")
def test_minimax_stays_fused_around_a_sparse_attention_which_no_trial_calls():
    pair, calls = Pair("minimax_h3"), []

    def with_sparse_attention(model):
        def patch(block, arguments, extras):
            def attention(h, rope_freqs, transformer_options):
                calls.append(transformer_options["marked"])  # ComfyUI's keeps statistics from call to call
                return block.attn(h, rope_freqs=rope_freqs, transformer_options=transformer_options).flip(0)

            *given, options = map(arguments.get, ("img", "t_emb", "mod_segments", "rope_freqs", "transformer_options"))
            return {"img": block(*given, transformer_options=options, attention=attention)}

        blocks = enumerate(model.model.diffusion_model.blocks)
        patches = {("double_block", index): partial(patch, block) for index, block in blocks}
        return {"patches_replace": {"dit": patches}, "marked": True}

    stock, model = pair.stock(torch.float32), pair.ours(torch.float32)
    got = pair.run_fused(model, **with_sparse_attention(model))
    assert calls == [True, True]
    expected = pair.run(stock, **with_sparse_attention(stock))
    assert relative_error(got, expected) < FLOAT32_TOLERANCE < relative_error(pair.run(stock), expected) / 100


def test_a_block_that_takes_other_arguments_does_not_slow_the_other_kinds(monkeypatch, warnings_said):
    expected, stock = predict("flux1", packed("flux1")), comfy.ldm.flux.layers.SingleStreamBlock

    class SingleStreamBlock(stock):
        def forward(self, tokens, vec, pe, attn_mask=None, modulation_dims=None, transformer_options=None):
            return stock.forward(self, tokens, vec, pe, attn_mask, modulation_dims, transformer_options)

    model, SingleStreamBlock.__module__ = packed("flux1"), stock.__module__
    model.model.diffusion_model.single_blocks[0].__class__ = SingleStreamBlock
    take_over(model)
    monkeypatch.setitem(globals(), "__name__", stock.__module__)  # as if ComfyUI had written it
    assert relative_error(predict("flux1", model), expected) < 0.02
    ledger = model.model.w6a8_ledger
    assert ledger.written == 1 and ledger.traced == {"they take other arguments in this ComfyUI": 1}
    assert sum("SingleStreamBlock are fused in part" in warning for warning in warnings_said()) == 1


class Prefetched(comfy.ops.disable_weight_init.Linear):
    """With a LoRA, as dynamic VRAM leaves a layer that it has prefetched and has no room to keep."""

    def prefetch(self):
        patches = {"weight": [(1.0, ("diff", (torch.eye(8),)), 1.0, None, None)]}
        self.weight_lowvram_function = comfy.model_patcher.LowVramPatch("weight", patches)
        geometry = comfy.memory_management.tensors_to_geometries([self.weight, None])
        buffer = torch.zeros(1024, dtype=torch.uint8)
        self._prefetch = dict(
            signature=None, resident=False, needs_cast=False, xfer_dest=buffer, cast_geometry=geometry
        )
        return self

    def forward(self, x):
        return x @ comfy.ops.resolve_cast_module_with_vbar(self, x.dtype, x.device, None, None, False)[0].T


@pytest.mark.usefixtures("without_dynamic_vram")
def test_a_prefetched_weight_gets_its_lora_once_in_every_slice_and_after_a_trial(monkeypatch):
    up, down = (Prefetched(8, 8, bias=False).prefetch() for _ in range(2))
    x = torch.randn(1, 6, 8)
    monkeypatch.setattr(pieces, "token_slices", lambda *_: [slice(0, 3), slice(3, 6)])
    got = pieces.feed_forward([up], "gelu_tanh", down, x.clone(), Fusion())
    assert torch.allclose(got, x + torch.nn.functional.gelu(x, approximate="tanh"), atol=1e-6)

    def forward(layer, x, transformer_options):
        return layer(x)

    call = {"x": x, "transformer_options": {}}
    assert not trial.objection(up, forward, forward, call, call, ["x"])
    assert torch.equal(up(x), x) and torch.equal(up(x), 2 * x)  # the second is what ComfyUI does unaided


def test_the_memory_compiler_records_no_trial_and_no_cached_index(monkeypatch):
    model, graph, paused = packed("qwen_edit"), memory_compiler(monkeypatch), []
    sample, repeat = trial._sample, torch.Tensor.repeat_interleave
    monkeypatch.setattr(trial, "_sample", lambda x: paused.append(graph.paused) or sample(x))
    predict("qwen_edit", model)
    assert paused and all(paused) and not graph.paused

    monkeypatch.setattr(torch.Tensor, "repeat_interleave", lambda *args: paused.append(graph.paused) or repeat(*args))
    paused.clear()
    pieces.index_of_runs.cache_clear()
    assert pieces.index_of_runs(((1, 2), (0, 1)), torch.device(DEVICE)).tolist() == [1, 1, 0] and paused == [True]


def test_the_memory_of_a_trial_is_given_back_before_the_recorded_block_takes_its_own(monkeypatch):
    """What is allocated during a pause stays in torch's cache, which the recording cannot use."""
    model, graph, made, releases = packed("wan"), memory_compiler(monkeypatch), [], []
    sample, release = trial._sample, comfy.model_management.soft_empty_cache

    def sampled(stream):
        made.append(weakref.ref(result := sample(stream)))
        return result

    def released():
        releases.append((graph.paused, len(made), any(tensor() is not None for tensor in made)))
        release()

    load(model)
    monkeypatch.setattr(trial, "_sample", sampled)
    monkeypatch.setattr(comfy.model_management, "soft_empty_cache", released)
    for _ in range(2):
        model.model.apply_model(**FAMILIES["wan"].inputs(model))
    monkeypatch.undo()
    assert releases == [(True, 3, False)]  # once, after the input and both results, with none of them held
