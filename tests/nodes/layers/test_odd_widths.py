"""5 and 3 bits, which no release of ComfyUI loads: the pack's nodes do, and a file gets them only when asked."""

import json

import pytest
import torch
from safetensors.torch import load_file
from source_support import comfy_layer, under
from support import convert, header_of, needs_host, needs_odd_widths, save

from testbed.metrics import relative_error

needs_host()

import comfy.ops
import comfy.quant_ops
import comfy.sd
from host_support import denoise, flux_lora, ran_int8, reference_model, run, six_bit_layers, small, stock_model

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers.kinds import from_tensors
from comfy_w6a8.nodes.patches import format_names
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import BY_BITS, W3A8, W5A8, W6A8, dense_weight, parse_marker
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.sources import open_source
from testbed.flux import with_stock_lora

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "double_blocks.0.img_attn.qkv"
BUDGET = "6.9bpw"  # between the sizes of this model at 4 and at 6 bits


@pytest.fixture
def dense(folders):
    return save(small("flux"), folders / "diffusion_models" / "dense.safetensors")


def packed_file(dense, bits, writer="pack"):
    """The small Flux, as a converter that leaves no record writes it."""
    state = small("flux")
    for planned, chosen in make_plan(open_source(dense), Options()).conversions().values():
        weight, kind = state[f"{planned.name}.weight"], BY_BITS[bits](16, chosen.rotation)
        if writer == "kitchen":
            state |= under(planned.name, comfy_layer(f"w{bits}a8", weight)[0])
        else:
            state |= under(planned.name, kind.encode(weight, Task("", "fast", weight.device)).tensors)
    return save(state, dense.with_name("packed.safetensors"))


def decoded_model(path):
    """A dense model of the file's values, on none of the pack's layers."""
    state = small("flux")
    for layer, parts in open_source(path).by_layer().items():
        if "comfy_quant" in parts:
            state[f"{layer}.weight"] = dense_weight(layer, parts).read()
    return comfy.sd.load_diffusion_model_state_dict(state, disable_dynamic=True)


def widths(model):
    return {layer.format.bits for layer in six_bit_layers(model).values()}


def formats_in(path):
    return {parse_marker(t)["format"] for name, t in load_file(path).items() if name.endswith("comfy_quant")}


def oldest_comfyui(path):
    return json.loads(header_of(path)["comfy_w6a8"])["oldest_comfyui"]


def saved(folders, model):
    result = run(W6A8Save, model=model)
    return folders / "output" / result["text"][0], result["advice"][0]


@pytest.mark.parametrize("writer", ["pack", pytest.param("kitchen", marks=needs_odd_widths)])
@pytest.mark.parametrize("bits", [5, 3])
def test_a_file_is_loaded_applied_and_saved_unchanged(folders, dense, bits, writer):
    path = packed_file(dense, bits, writer)
    model = run(W6A8ModelLoader, unet_name=path.name)
    expected = denoise(model)
    assert widths(model) == {bits} and ran_int8(model)
    assert relative_error(expected, denoise(decoded_model(path))) < 0.02
    assert torch.equal(denoise(model, resident=0), expected)
    applied, _ = run(W6A8Apply, model=stock_model(), file=f"diffusion_models/{path.name}")
    assert torch.equal(denoise(applied), expected)

    again, advice = saved(folders, model)
    assert "Only this pack opens it" in advice and f"{bits}-bit" in advice and oldest_comfyui(again) == ""
    before, after = load_file(path), load_file(again)
    for name in (name for name in before if name.startswith(f"{LAYER}.weight")):
        assert torch.equal(after[name].view(torch.uint8), before[name].view(torch.uint8))
    assert convert(dense, "--verify", again) == 0
    assert torch.equal(denoise(run(W6A8ModelLoader, unet_name=again.name)), expected)


@pytest.mark.parametrize("bits", [5, 3])
def test_a_lora_runs_as_a_branch_and_is_merged_by_save(folders, dense, bits):
    path, lora = packed_file(dense, bits), flux_lora(share=0.3)
    model, reference = with_stock_lora(run(W6A8ModelLoader, unet_name=path.name), lora), decoded_model(path)
    base, expected = denoise(reference), denoise(with_stock_lora(reference, lora))
    for resident in (1, 0):
        assert relative_error(denoise(model, resident) - base, expected - base) < 0.05
    assert ran_int8(model)

    merged = run(W6A8ModelLoader, unet_name=saved(folders, model)[0].name)
    assert widths(merged) == {bits}
    moved, wanted = denoise(merged) - base, expected - base
    assert float((moved * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.1)  # beside rounding noise


@pytest.mark.parametrize("bits", [5, 3])
def test_a_weight_that_comfyui_rounds_again_keeps_its_format_and_the_change(bits):
    kind, weight = BY_BITS[bits](32, 64), torch.randn(128, 1024)
    tensors = kind.encode(weight, Task("", "fast", weight.device)).tensors
    layer = from_tensors(tensors, weight.shape, None, torch.float32, False)
    before, change = layer.weight.dequantize(), torch.randn_like(weight) * 0.03
    layer.set_weight(before + change, seed=1)
    assert layer.format == kind
    assert layer.state_dict().keys() == tensors.keys() and layer.weight_s_rel.shape == (128, 32)
    moved = layer.weight.dequantize() - before
    assert float((moved * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("asked", [False, True])
def test_a_budget_for_a_file_has_five_bits_only_when_asked(folders, dense, asked):
    target, output = W5A8.option if asked else "auto", folders / "out.safetensors"
    assert convert(dense, "-o", output, "--budget", BUDGET, "--format", target) == 0
    model = run(W6A8QuantizeModel, model=stock_model(), budget=BUDGET, format=target)
    for path in (output, saved(folders, model)[0]):
        assert (W5A8.name in formats_in(path)) == asked and (oldest_comfyui(path) == "") == asked


def test_a_loaders_budget_has_five_bits_and_less_error_unless_it_is_portable(dense):
    free, portable = (run(W6A8ModelLoader, unet_name=dense.name, budget=BUDGET, portable=on) for on in (False, True))
    assert 5 in widths(free) and 5 not in widths(portable)
    exact = denoise(reference_model())
    assert relative_error(denoise(free), exact) < relative_error(denoise(portable), exact)


def test_save_widens_the_five_bits_that_nobody_asked_for(folders, dense, warnings_said):
    for _ in ("quantized", "from the cache"):
        model = run(W6A8ModelLoader, unet_name=dense.name, budget=BUDGET)
        path, advice = saved(folders, model)
        assert 5 in widths(model) and W5A8.name not in formats_in(path)
        assert oldest_comfyui(path) == "0.38.0" and "opens it from ComfyUI 0.38" in advice
    assert any("has 6 there" in warning for warning in warnings_said())
    assert convert(dense, "--verify", path) == 0
    assert torch.equal(denoise(run(W6A8ModelLoader, unet_name=path.name)), denoise(model))
    assert W5A8.name not in formats_in(saved(folders, with_stock_lora(model, flux_lora()))[0])

    asked = run(W6A8ModelLoader, unet_name=dense.name, budget=BUDGET, format=W5A8.option)
    assert W5A8.name in formats_in(saved(folders, asked)[0])


@pytest.mark.parametrize("kind", [W5A8, W3A8])
def test_a_comfyui_that_checks_widths_gets_a_name_that_no_file_has(monkeypatch, kind):
    """From 0.38 on, ComfyUI has this table, and refuses a layer whose width is not that of its format."""
    if kind.name in comfy.quant_ops.QUANT_ALGOS:
        pytest.skip("this ComfyUI loads the format itself")
    table, known = {kind.stand_in: 4, W6A8.name: 6}, dict(comfy.quant_ops.QUANT_ALGOS)
    monkeypatch.setattr(comfy.ops, "_GROUPED_INT8_FORMATS", table, raising=False)
    monkeypatch.setattr(comfy.quant_ops, "QUANT_ALGOS", known)
    monkeypatch.setenv("COMFY_W6A8_DISABLE_PATCHES", "format_names")
    format_names.install()
    assert compat.loadable_name(kind(16, 256)) == kind.stand_in

    monkeypatch.delenv("COMFY_W6A8_DISABLE_PATCHES")
    format_names.install()
    name = compat.loadable_name(kind(16, 256))
    assert table[name] == kind.bits and known[name]["comfy_tensor_layout"] == "AsymW4A8Int8Layout"
    assert kind.name not in {*table, *known} and table[kind.stand_in] == 4


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (W3A8, {"weight_codebook": None}, "weight_codebook is missing"),
        (W3A8, {"weight_codebook": torch.ones(16)}, "weight_codebook, torch.float32 of shape"),
        (W5A8, {"weight_codebook": torch.ones(32)}, "no part of W5A8"),
        (W5A8, {"weight": torch.ones(768, 192, dtype=torch.int8)}, "not packed 5-bit data"),
        (W5A8, {"weight_s_rel": torch.ones(768, 8)}, "weight_s_rel is"),
    ],
)
def test_a_layer_that_does_not_fit_its_format_is_refused(dense, kind, change, message):
    weight = small("flux")[f"{LAYER}.weight"]
    parts = kind(16, 256).encode(weight, Task("", "fast", weight.device)).tensors | change
    path = save(small("flux") | under(LAYER, {part: t for part, t in parts.items() if t is not None}), dense)
    with pytest.raises(W6A8Error, match=f"{path.name}.*{LAYER}.*{message}"):
        run(W6A8ModelLoader, unet_name=path.name)
