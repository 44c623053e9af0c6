"""A replayed block gives the bits of a traced one, whatever changes after it was recorded."""

import gc
import statistics
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import needs_host
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

needs_host()

import comfy.ldm.ernie.model as ernie
import comfy.ldm.krea2.model as krea2
import comfy.model_management
import comfy.ops
from comfy.ldm.modules import attention as comfy_attention
from family_support import packed_state, predict
from host_support import flux_lora, load
from parity_support import without_rounding
from program_support import PROGRAMS, code_of, inputs, norm
from tracing_support import WIDTH, noise, packed_layer

from comfy_w6a8.nodes import patch_switches
from comfy_w6a8.nodes.inspection.running import fusion
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.nodes.patches.fused_blocks import code_watch
from comfy_w6a8.nodes.patches.fused_blocks.blocks import fuse_blocks
from comfy_w6a8.nodes.patches.sdpa_flags import quick_sdpa_kernel
from comfy_w6a8.nodes.patches.tracing import worth
from comfy_w6a8.nodes.patches.tracing.replay import code as watched_code
from comfy_w6a8.nodes.patches.tracing.replay import replayer
from testbed.conversion import converted
from testbed.families import FAMILIES
from testbed.flux import with_stock_lora
from testbed.metrics import relative_error
from testbed.other_models import OTHER_MODELS

pytestmark = pytest.mark.usefixtures("folders")

PASSES = 4  # after which every block of a small model is replayed


@pytest.fixture(autouse=True)
def _no_collection():
    """The collector's callbacks count as foreign code, and so would put a recording off to the next call."""
    gc.disable()
    yield
    gc.enable()


def traced_and_recorded(name):
    models = []
    for off in ("written_blocks,replayed_blocks", "written_blocks"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(patch_switches.SWITCH, off)
            take_over(model := FAMILIES[name].load(packed_state(name)))
        models.append(model)
    for _ in range(PASSES - 1):
        predict(name, models[1])
    return models


def replays_in(model, work):
    before = model.model.w6a8_ledger.replayed
    return work(), model.model.w6a8_ledger.replayed - before


@pytest.mark.parametrize("name", FAMILIES)
def test_other_inputs_give_the_bits_of_a_trace(name):
    def other_pass(model):
        load(model)
        given = FAMILIES[name].inputs(model)
        given |= {"x": given["x"].flip(-1), "t": given["t"] / 2, "c_crossattn": -given["c_crossattn"]}
        return model.model.apply_model(**given, transformer_options={})

    traced, recorded = traced_and_recorded(name)
    got, replays = replays_in(recorded, partial(other_pass, recorded))
    assert torch.equal(got, other_pass(traced))
    assert replays == traced.model.w6a8_ledger.traced.total() > 0 and not traced.model.w6a8_ledger.replayed


def test_a_block_that_takes_no_options_is_replayed_with_comfyuis_own_call_of_torchs_attention(monkeypatch):
    def with_one_kernel(*args, **kwargs):  # as ComfyUI's is on a GPU
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(*args, **kwargs)

    monkeypatch.setattr(ernie, "optimized_attention", comfy_attention.attention_pytorch)
    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", with_one_kernel)
    family = OTHER_MODELS["ernie"]
    take_over(model := family.load(converted(family.state())))
    load(model)
    run = partial(model.model.apply_model, **family.inputs(model), transformer_options={})
    first, *_ = (run() for _ in range(PASSES - 1))
    got, replays = replays_in(model, run)
    assert replays == 2 and torch.equal(got, first) and comfy.ops.scaled_dot_product_attention is with_one_kernel

    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", half_of(with_one_kernel))
    assert not torch.equal(run(), first)


def half_of(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


def new_scale(patch, block):
    block.prenorm.scale = nn.Parameter(block.prenorm.scale + 0.5, requires_grad=False)


CHANGES = {
    "a setting": lambda patch, block: patch.setattr(block.prenorm, "eps", 9.0),
    "a parameter's values": lambda patch, block: block.prenorm.scale.data.add_(0.5),
    "a parameter": new_scale,
    "a method": lambda patch, block: patch.setattr(type(block.mlp), "forward", half_of(type(block.mlp).forward)),
    "a method, for one of ComfyUI's": lambda patch, block: patch.setattr(
        type(block.mlp), "forward", nn.Identity.forward
    ),
    "a helper": lambda patch, block: patch.setattr(krea2, "apply_rope", lambda q, k, freqs: (q, k)),
    "a helper, for one of ComfyUI's": lambda patch, block: patch.setattr(krea2.F, "sigmoid", torch.tanh),
    "attention": lambda patch, block: patch.setattr(
        krea2, "optimized_attention_masked", half_of(krea2.optimized_attention_masked)
    ),
    "a hook": lambda patch, block: block.attn.wo.register_forward_hook(lambda layer, args, out: -out),
    "a weight wrapper": lambda patch, block: block.mlp.down.weight_function.append(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_acts_at_the_next_call(change):
    results = []
    for model in traced_and_recorded("krea2"):
        load(model)  # only now, as dynamic VRAM's loading would take some of the changes back
        run = partial(model.model.apply_model, **FAMILIES["krea2"].inputs(model), transformer_options={})
        before = run()
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[change](patch, model.model.diffusion_model.blocks[1])
            results.append([run() for _ in range(3)])
    assert all(map(torch.equal, *results)) and not torch.equal(results[1][0], before)


@pytest.mark.parametrize(
    "options",
    [
        {"patches": {"attn1_output_patch": [lambda out, extra: -out]}},
        {"optimized_attention_override": half_of(lambda own, *args, **kwargs: own(*args, **kwargs))},
    ],
    ids=["a patch", "an override"],
)
def test_an_option_acts_at_the_next_call_and_ends_with_it(options):
    traced, recorded = traced_and_recorded("krea2")
    plain, changed = predict("krea2", traced), predict("krea2", traced, **options)
    assert not torch.equal(plain, changed)
    assert all(torch.equal(predict("krea2", recorded, **options), changed) for _ in range(PASSES))
    assert torch.equal(predict("krea2", recorded), plain)


@pytest.mark.parametrize("resident", [1.0, 0.5, 0])
def test_a_lora_and_offloading_after_the_recording(resident):
    traced, recorded = (with_stock_lora(model, flux_lora(0.2)) for model in traced_and_recorded("flux1"))
    expected = predict("flux1", traced, resident=resident)
    assert all(torch.equal(predict("flux1", recorded, resident=resident), expected) for _ in range(PASSES))


def test_cancel_stops_a_replayed_pass_and_inspect_counts_replays():
    _, model = traced_and_recorded("krea2")
    assert "3 traced calls ran from a recording" in fusion(model, True).text
    load(model)
    given = FAMILIES["krea2"].inputs(model)
    model.model.diffusion_model.blocks[1].register_forward_pre_hook(
        lambda *_: comfy.model_management.interrupt_current_processing()
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        model.model.apply_model(**given, transformer_options={})
    assert model.model.w6a8_ledger.replayed == 4


# Blocks with any code. This file and the programs count as ComfyUI's.

GAIN = 1.0


class Block(nn.Module):
    def __init__(self, code, seed):
        super().__init__()
        self.code, self.gains = code, [1.0]
        for number, name in enumerate(("q", "k", "gate", "up", "down")):
            self.add_module(name, packed_layer(seed=seed + number))

    def forward(self, x, y, v, w, transformer_options):
        return self.code(self, x, y, v, w, transformer_options)


@pytest.fixture(autouse=True)
def _this_code_is_guarded(monkeypatch):
    monkeypatch.setattr(watched_code, "_GUARDED", (*watched_code._GUARDED, f"{__name__}.", "program_support."))
    monkeypatch.setattr(code_watch, "_STOCK_PACKAGES", {*code_watch._STOCK_PACKAGES, __name__.partition(".")[0]})


def model_of(code):
    model = nn.ModuleList(Block(code, seed) for seed in (0, 10))
    fuse_blocks(model)
    return model


def check(model, options=None, passes=3):
    """Against the code alone, with new inputs at each call."""
    with without_rounding(), torch.inference_mode():
        for block in [*model] * passes:
            first, second = (given := inputs()), [tensor.clone() for tensor in given]
            expected = tree_leaves((Block.forward(block, *first, dict(options or {})), first))
            got = tree_leaves((block(*second, dict(options or {})), second))
            if not all(tensor.norm().isfinite() for tensor in expected):
                reject()
            assert max(map(relative_error, got, expected)) < 1e-3


@settings(max_examples=60)
@given(PROGRAMS, st.integers(1, 3))
def test_any_program(program, results):
    torch.manual_seed(0)
    steps = code_of(program, results)
    model = model_of(lambda block, x, y, v, w, options: (steps(block, x, y, v, w), x + block.q(y)))
    check(model)
    assert model.w6a8_ledger.replayed


def reads_everything(block, x, y, v, w, options):
    gain = GAIN * block.gains[0] * getattr(block, "late", 1.0) * options.get("gain", {}).get("value", 1.0)
    return x + block.q(norm(y, w)) * (gain * (2 if "flag" in options else 1))


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, block, options: patch.setitem(globals(), "GAIN", 3.0),
        lambda patch, block, options: block.gains.insert(0, 3.0),
        lambda patch, block, options: setattr(block, "late", 3.0),
        lambda patch, block, options: options["gain"].update(value=3.0),
        lambda patch, block, options: options.update(flag=None),
    ],
    ids=["a global", "an item of a list", "a new attribute", "an option's item", "a new option"],
)
def test_whatever_the_code_reads_is_guarded(change, monkeypatch):
    check(model := model_of(reads_everything), options := {"gain": {"value": 1.0}})
    assert model.w6a8_ledger.replayed
    change(monkeypatch, model[1], options)
    check(model, options)


def test_arguments_that_begin_to_share_memory():
    def code(block, x, y, v, w, options):
        normed = norm(y, w)
        x.mul_(-1)
        return block.q(normed)

    check(model := model_of(code))
    x, _, v, w = inputs()
    with without_rounding():
        expected = code(model[0], twin := x.clone(), twin[:], v, w, {})
        assert relative_error(model[0](x, x[:], v, w, {}), expected) < 1e-3


def counts(block, x, y, v, w, options):
    options["calls"] = options.get("calls", 0) + 1
    return x + block.q(y)


def under_autocast(block, x, y, v, w, options):
    with torch.autocast(x.device.type, torch.bfloat16):
        factor = y @ y.mT
    return x + block.q(factor.float() @ y)


def with_one_attention_kernel(block, x, y, v, w, options):
    with quick_sdpa_kernel(SDPBackend.MATH):
        return x + block.q(nn.functional.scaled_dot_product_attention(y, y, y))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda block, x, y, *_: x + block.q(y if y[0, 0, 0].item() > 0 else -y), "may depend on values"),
        (lambda block, x, y, *_: x + block.q(y * y[0, 0, :1].tolist()[0]), "calls tolist, which gives no tensor"),
        (lambda block, x, y, *_: x + block.q(y * (len(y[y > 0]) % 3)), "may depend on values"),
        (lambda block, x, y, *_: x + block.q(y * statistics.mean((1, 2))), "they call statistics."),
        (lambda block, x, y, *_: x + block.q(y.clone().unsqueeze_(0)[0]), "reshapes a tensor in place"),
        (counts, "changes a setting or an argument"),
        (under_autocast, "they call torch.amp"),
        (with_one_attention_kernel, "they call torch."),
    ],
)
def test_what_a_replay_could_get_wrong_is_traced_and_the_node_says_why(code, reason, monkeypatch, warnings_said):
    monkeypatch.setattr(worth.Work, "is_worth_tracing", lambda self, streams, may_replay=False: may_replay)
    check(model := model_of(code), passes=6)
    (why,) = model.w6a8_ledger.not_replayed
    assert reason in why and not model.w6a8_ledger.replayed
    assert any(f"waiting for Python, because {why}" in said for said in warnings_said())


def test_new_sizes_do_not_fill_the_memory_and_no_tensor_is_kept(monkeypatch):
    monkeypatch.setattr(replayer, "_MOST_KEYS", 3)
    model, held = model_of(reads_everything), []
    for tokens in [size for size in range(2, 9) for _ in range(4)]:
        given, options = inputs(tokens), {"gain": {"table": noise(WIDTH)}}
        held += map(weakref.ref, (*given, options["gain"]["table"], model[0](*given, options)))
    del given, options
    assert not any(reference() is not None for reference in held)
    assert len(model[0].w6a8_block.replayer._calls) == 3 and model.w6a8_ledger.replayed >= 7
