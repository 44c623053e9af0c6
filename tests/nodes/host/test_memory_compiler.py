"""ComfyUI 0.42 records what a forward allocates, to replay it. What is kept must be allocated while that is paused."""

import gc

import pytest
import torch
from support import DEVICE, needs_host
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

needs_host()

import comfy.model_management
from family_support import packed, predict
from host_support import encode, flux_lora, load, memory_compiler, mixed_model, run, six_bit_layers

from comfy_w6a8.kernels import codec, dispatch
from comfy_w6a8.nodes import patch_switches
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers import warm_up
from comfy_w6a8.nodes.patches.fused_blocks import pieces
from testbed import random_encoders
from testbed.families import FAMILIES
from testbed.flux import with_stock_lora

pytestmark = pytest.mark.usefixtures("folders")


class Recording(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.allocations = graph, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def storages(tree):
            tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
            return {StorageWeakRef(tensor.untyped_storage()): tensor.shape for tensor in tensors}

        result, given = operation(*args, **(kwargs or {})), storages((args, kwargs))
        if not self.graph.paused:
            self.allocations += [(new, operation, shape) for new, shape in storages(result).items() if new not in given]
        return result

    def still_alive(self):
        gc.collect()
        assert self.allocations or DEVICE.type == "cuda"  # where a kernel's buffers pass by the dispatcher
        return [(operation, shape) for storage, operation, shape in self.allocations if not storage.expired()]


def kept_by_a_first_pass(name, model, monkeypatch):
    for cached in (codec.hadamard, codec._e4m3_table, pieces.index_of_runs):
        cached.cache_clear()
    warm_up._make_tables(list(six_bit_layers(model).values()), DEVICE)  # on a CPU, the node does not
    load(model)
    inputs = FAMILIES[name].inputs(model)
    with Recording(memory_compiler(monkeypatch)) as recording:
        model.model.apply_model(**inputs)
    return recording.still_alive()


@pytest.mark.parametrize("name", ["qwen_edit", "minimax_h3", "krea2"])
@pytest.mark.parametrize("fused", [True, False])
def test_a_first_pass_keeps_nothing_that_was_recorded(name, fused, monkeypatch):
    assert not kept_by_a_first_pass(name, packed(name, fused), monkeypatch)


def test_nor_do_its_branches(monkeypatch):
    assert not kept_by_a_first_pass("flux1", with_stock_lora(packed("flux1"), flux_lora()), monkeypatch)


def test_a_branch_that_follows_its_paged_weight_is_not_recorded(monkeypatch):
    load(model := with_stock_lora(packed("flux1"), flux_lora()))
    layer = model.get_model_object("diffusion_model.single_blocks.0.linear1")
    monkeypatch.setattr(compat, "is_paged", lambda layer: True)
    monkeypatch.setattr(compat, "is_paged_in", lambda layer: True)
    with Recording(memory_compiler(monkeypatch)) as recording:
        factors = layer.patched.streamed(layer, torch.device("meta"), None)
        layer.bias.clone()
    assert factors.up.is_meta and layer.patched.factors is factors and not recording.still_alive()


def test_the_recording_notices_a_table_that_is_kept(monkeypatch):
    codec.hadamard.cache_clear()
    with Recording(memory_compiler(monkeypatch)) as recording:
        codec.rotate(torch.ones(1, 64), 64)
    assert [shape for _, shape in recording.still_alive()] == [(64, 64)]


def keys_used(work, monkeypatch):
    used, route = set(), dispatch.route
    monkeypatch.setattr(dispatch._thread, "choices", {})
    monkeypatch.setattr(dispatch, "route", lambda key, forced: used.add(key) or route(key, forced))
    work()
    return used


def test_a_node_checks_the_kernels_that_its_model_will_use(monkeypatch):
    model = mixed_model()
    keys = warm_up.dispatch_keys(model)
    assert len(keys) == 3 and set(keys) == keys_used(lambda: predict("flux1", model), monkeypatch)


def test_factors_that_are_kept_in_another_dtype_are_not_recorded(monkeypatch):
    load(model := with_stock_lora(packed("flux1"), flux_lora()))
    layer = model.get_model_object("diffusion_model.single_blocks.0.linear1")
    layer.bias, x = None, torch.ones(2, 256, dtype=torch.float16, device=DEVICE)
    warm_up._make_tables([layer], DEVICE)
    with Recording(memory_compiler(monkeypatch)) as recording:
        layer(x * 2)
    assert layer.patched.kept.layer.up.dtype == x.dtype and not recording.still_alive()


def test_kernels_that_are_first_checked_during_a_pass_are_not_recorded(monkeypatch):
    model, graph, rank, paused = packed("flux1", fused=False), memory_compiler(monkeypatch), dispatch.rank, []
    monkeypatch.setattr(dispatch, "rank", lambda *arguments: paused.append(graph.paused) or rank(*arguments))
    monkeypatch.setattr(dispatch._thread, "choices", {})
    dispatch.route.cache_clear()
    predict("flux1", model)
    assert paused and all(paused)


@pytest.mark.parametrize("patched", ["weight", "bias"])
def test_what_dynamic_vram_patches_in_a_block_is_not_kept(patched, monkeypatch):
    """Its first cast gives a new tensor. Later ones give the copy that it has written into the layer's pages."""
    load(model := packed("flux1"))
    layer = model.get_model_object("diffusion_model.single_blocks.0.linear1")
    x = torch.ones(2, 256, dtype=layer.bias.dtype, device=DEVICE)
    pages = {"weight": layer.weight.to(DEVICE).detach(), "bias": layer.bias.to(DEVICE, copy=True)}
    layer.run(x, *pages.values(), None, None, False)  # kernels make their tables
    for name, tensor in pages.items():
        monkeypatch.setattr(layer, f"_v_{name}", tensor, raising=False)

    with Recording(memory_compiler(monkeypatch)) as recording:
        layer.run(x, *(pages | {patched: pages[patched].clone()}).values(), None, None, True)
    assert layer.patched.kept is None and not recording.still_alive()
    layer.run(x, *pages.values(), None, None, True)
    assert layer.patched.kept.layer.bias is pages["bias"]


def language_model():
    dense = random_encoders.qwen3_4b(**random_encoders.SMALL_QWEN3).load()
    return run(W6A8QuantizeTextEncoder, clip=dense, auto_calibrate="never")


def generate(clip):
    return clip.generate(clip.tokenize("Once"), do_sample=False, max_length=2)


@pytest.mark.parametrize("is_on", [True, False])
def test_generation_checks_its_kernels_before_its_first_block(is_on, monkeypatch):
    monkeypatch.setenv(patch_switches.SWITCH, "" if is_on else "generation")
    clip, events, route = language_model(), [], dispatch.route
    assert {key.dtype for key in warm_up.dispatch_keys(clip.patcher)} == {torch.float32}
    assert {key.dtype for key in keys_used(lambda: encode(clip), monkeypatch)} == {torch.float32}

    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *args, **kwargs: True)
    monkeypatch.setattr(dispatch, "route", lambda key, forced: events.append(key) or route(key, forced))
    block = clip.patcher.model.get_submodule("qwen3_4b.transformer.model.layers.0")
    with block.register_forward_pre_hook(lambda *call: events.append("block")):
        generate(clip)
    before = set(events[: events.index("block")])
    used = {key for key in events if key != "block" and key.dtype == torch.bfloat16}
    assert used and before == (used if is_on else set())


def test_generation_keeps_nothing_that_was_recorded(monkeypatch):
    clip = language_model()
    for cached in (codec.hadamard, codec._e4m3_table):
        cached.cache_clear()
    warm_up._make_tables([m for m in clip.patcher.model.modules() if isinstance(m, warm_up.PackedLayer)], DEVICE)
    clip.load_model()
    block = clip.patcher.model.get_submodule("qwen3_4b.transformer.model.layers.0.mlp")
    recording, forward = Recording(memory_compiler(monkeypatch)), block.forward

    def recorded(x):
        with recording:
            return forward(x)

    monkeypatch.setattr(block, "forward", recorded)
    generate(clip)
    assert not recording.still_alive()
