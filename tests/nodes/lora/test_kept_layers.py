"""A layer that a loader keeps in FP8 takes a LoRA as exactly as a dense one. The weights are random."""

import pytest
import torch
from support import needs_host, save

from testbed import stored_weights
from testbed.metrics import relative_error

needs_host()

import comfy.hooks
import comfy.sd
from comfy_kitchen.tensor import QuantizedTensor
from host_support import denoise, load, run, sample, small

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.lora_loader import W6A8LoraLoader
from comfy_w6a8.nodes.inspection import loras
from testbed.flux import with_stock_lora
from testbed.random_models import random_lora

LAYER = "diffusion_model.time_in.out_layer"
WEIGHT = f"{LAYER.partition('.')[2]}.weight"


@pytest.fixture(params=["plain", "scaled"])
def model(folders, request):
    state = small("flux")
    parts = stored_weights.scaled_fp8(state[WEIGHT])
    if request.param == "plain":
        parts = {"weight": state[WEIGHT].to(torch.float8_e4m3fn)}
    state |= {WEIGHT.replace("weight", part): tensor for part, tensor in parts.items()}
    return run(W6A8ModelLoader, unet_name=save(state, folders / "diffusion_models" / "a.safetensors").name)


@pytest.fixture
def lora():
    return random_lora({LAYER: small("flux")[WEIGHT]}, 4, 0.3)


def weight_of(model):
    return model.model.get_submodule(LAYER).weight


def expected(model, lora):
    up, down = (next(tensor for name, tensor in lora.items() if part in name).float() for part in ("up", "down"))
    alpha = next((float(tensor) for name, tensor in lora.items() if name.endswith("alpha")), len(down))
    return weight_of(model).dequantize().float().cpu() + up @ down * alpha / len(down)


@pytest.mark.parametrize("resident", [1, 0])
def test_it_is_not_rounded_again_and_is_fp8_once_the_lora_is_gone(model, lora, resident, warnings_said):
    before, wanted, patched = denoise(model), expected(model, lora), with_stock_lora(model, lora)
    assert relative_error(denoise(patched, resident), before) > 0.01
    assert relative_error(weight_of(patched).float().cpu(), wanted) < 0.004  # FP8 would give 0.04
    assert torch.equal(denoise(model), before) and isinstance(weight_of(model), QuantizedTensor)
    assert "quantized again" not in " ".join(warnings_said())
    assert not any(found.noisy for found in loras.describe(patched))


def test_a_hook_and_the_packs_loader_act_alike(model, lora, folders):
    result = W6A8LoraLoader.execute(model=model, lora_name=save(lora, folders / "loras" / "a.safetensors").name)
    assert "warnings" not in result.ui and "quantized again" not in result.ui["text"][0]
    before, patched = sample(model), sample(result[0])
    hooked = sample(model, hooks=comfy.hooks.create_hook_lora(lora, 1.0, 0))
    assert relative_error(hooked, patched) < 0.2 * relative_error(before, patched)


def test_comfyuis_save_has_the_lora_once_while_it_is_loaded(model, lora):
    wanted, patched = expected(model, lora), with_stock_lora(model, lora)
    load(patched)
    state = patched.model_state_dict_for_saving(patched.model.diffusion_model, "diffusion_model.")
    assert WEIGHT.replace("weight", "comfy_quant") in state
    assert relative_error(state[WEIGHT].float() * state[f"{WEIGHT}_scale"], wanted) < 0.05
    assert relative_error(weight_of(patched).float().cpu(), wanted) < 0.004
