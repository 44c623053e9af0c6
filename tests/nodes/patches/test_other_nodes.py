"""Nodes that were written for dense weights: extracting, bypassing, wrapping and copying."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from support import needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.sd
from comfy_extras.nodes_lora_extract import LoraSave
from comfy_extras.nodes_model_merging import ModelSubtract
from host_support import denoise, flux_lora, load, mixed_model, run, small, stock_model

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.patches.model_patcher import branches_of
from testbed.conversion import converted
from testbed.flux import with_branches, with_stock_lora

pytestmark = pytest.mark.usefixtures("folders")
BLOCK = "diffusion_model.double_blocks.0"


@pytest.fixture(params=["uniform", "mixed"])
def model(request, folders):
    return run(W6A8QuantizeModel, model=stock_model()) if request.param == "uniform" else mixed_model()


@pytest.mark.parametrize("kind", ["standard", "full_diff"])
def test_an_extracted_lora_is_the_one_that_went_in(model, folders, kind):
    layer = f"{BLOCK}.img_attn.qkv"
    lora = {key: value for key, value in flux_lora(0.3).items() if key.startswith(layer)}
    difference = ModelSubtract().merge(with_stock_lora(model, lora), model, 1.0)[0]
    LoraSave.execute("loras/x", 4, kind, False, model_diff=difference)
    saved = {key: value.float() for key, value in load_file(next(folders.glob("output/loras/*"))).items()}

    def change(tensors):
        return tensors[f"{layer}.lora_up.weight"].float() @ tensors[f"{layer}.lora_down.weight"].float()

    got = change(saved) if kind == "standard" else saved[f"{layer}.diff"]
    assert relative_error(got, change(lora) / 2) < (0.25 if kind == "standard" else 0.005)  # the node clips its factors


@pytest.mark.parametrize("step", ["quantize", "apply", "save"])
def test_a_bypass_lora_acts_in_the_result_and_not_in_the_input(model, step):
    base, lora = stock_model() if step == "quantize" else model, flux_lora(0.3)
    before = denoise(base)
    bypassed = comfy.sd.load_bypass_lora_for_models(base, None, lora, 0.8, 0)[0]
    expected = denoise(bypassed)
    if step == "save":
        result = run(W6A8ModelLoader, unet_name=run(W6A8Save, model=bypassed)["text"][0].partition("/")[2])
    else:
        result = run(W6A8QuantizeModel, model=bypassed) if step == "quantize" else run(W6A8Apply, model=bypassed)[0]
    assert relative_error(denoise(result), expected) < 0.35 * relative_error(before, expected)
    assert torch.equal(denoise(base), before)
    assert torch.equal(denoise(bypassed), expected)


def test_a_lora_from_before_apply_becomes_a_branch():
    stock = comfy.sd.load_diffusion_model_state_dict(converted(small("flux")))
    lora = flux_lora(0.2)
    early = run(W6A8Apply, model=with_stock_lora(stock, lora))[0]
    assert len(branches_of(early)) == 13
    assert torch.equal(denoise(early), denoise(with_branches(run(W6A8Apply, model=stock)[0], lora)))


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs)


def wrapped(model):
    twin = model.clone()
    twin.add_object_patch(BLOCK, Wrapper(twin.get_model_object(BLOCK)))
    return twin


@pytest.mark.parametrize("wrap_first", [True, False])
def test_a_block_in_another_nodes_module_keeps_its_lora(model, wrap_first):
    lora, first = flux_lora(0.2), denoise(model)
    expected = denoise(with_stock_lora(model, lora))
    both = with_stock_lora(wrapped(model), lora) if wrap_first else wrapped(with_stock_lora(model, lora))
    assert torch.equal(denoise(both), expected)
    assert torch.equal(denoise(both, resident=0), expected)
    assert torch.equal(denoise(with_branches(model, lora)), expected)  # loaded while the wrapper is still on
    assert torch.equal(denoise(model), first)


def test_a_copy_of_the_network_gives_the_same_output(model):
    if model.is_dynamic():
        pytest.skip("under dynamic VRAM, a copy of any loaded network would free the original's buffers")
    patched = with_stock_lora(model, flux_lora(0.2))
    expected = denoise(patched)
    twin = patched.clone()
    twin.add_object_patch("diffusion_model", copy.deepcopy(patched.model.diffusion_model))
    assert torch.equal(denoise(twin), expected)


def test_bare_weights_give_the_output_of_their_layers(model):
    load(model)
    for name in ("img_attn.qkv", "img_attn.proj", "img_mlp.0"):
        layer = model.model.get_submodule(f"{BLOCK}.{name}")
        x = torch.randn(5, 256).to(model.load_device, layer.weight.dtype)
        for weight in (layer.weight, layer.weight.data, layer.weight.clone()):
            assert torch.equal(torch.nn.functional.linear(x, weight.to(x.device), layer.bias.to(x.device)), layer(x))
        assert (
            relative_error(layer.weight.float().dequantize().cpu(), small("flux")[f"{BLOCK[16:]}.{name}.weight"]) < 0.08
        )
