"""A file can forbid quantizing the activations of a layer, with `full_precision_matrix_mult` in its marker."""

import copy
import json
from functools import cache

import pytest
import torch
from support import needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.ops
import comfy.sd
from host_support import load, run, six_bit_layers, small, stock_model

from comfy_w6a8 import kernels
from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers.kinds import adopted, in_place_of, with_loadable_banks
from comfy_w6a8.nodes.loading import model_copy
from comfy_w6a8.ops.formats import INT8, MARKER, W6A8, marker_tensor
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.tensor import layout
from testbed.conversion import converted

pytestmark = pytest.mark.usefixtures("folders")
KEY = "full_precision_matrix_mult"
LAYER = "double_blocks.0.img_attn.qkv"


def marker(tensor):
    return json.loads(tensor.numpy().tobytes())


@cache
def marked_state():
    state = converted(small("flux"))
    for name in [name for name in state if name.endswith(MARKER)]:
        marked = {KEY: True} if name.startswith(LAYER) else {}
        state[name] = marker_tensor(marker(state[name]) | {"format": W6A8.name} | marked)
    return state


def stock():
    return comfy.sd.load_diffusion_model_state_dict(compat.relabel(dict(marked_state())))


def taken_over(weight_only=False):
    model_copy.take_over(model := stock(), weight_only)
    return model


def marked_in(network):
    state = network.state_dict()
    return {name.removesuffix(f".{MARKER}") for name in state if name.endswith(MARKER) and KEY in marker(state[name])}


WAYS = {
    "loader": lambda: run(W6A8ModelLoader, unet_name="marked.safetensors"),
    "apply": lambda: run(W6A8Apply, model=stock())[0],
    "apply a file": lambda: run(W6A8Apply, model=stock_model(), file="diffusion_models/marked.safetensors")[0],
    "apply again": lambda: run(W6A8Apply, model=taken_over())[0],
    "second model": lambda: taken_over().clone(force_deepcopy=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_layer_runs_in_full_precision_and_keeps_its_marker(way, folders):
    save(marked_state(), folders / "diffusion_models" / "marked.safetensors")
    load(model := WAYS[way]())
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).to(model.load_device)
    for name, layer in six_bit_layers(model).items():
        if layer.in_features == 256:
            weight = kernels.dequantize(layout.unwrap(layer.weight.to(x.device)))
            error = relative_error(layer(x), torch.nn.functional.linear(x, weight, layer.bias.to(x)))
            assert error < 1e-5 if name.endswith(LAYER) else error > 1e-3
    assert marked_in(model.model.diffusion_model) == {LAYER}


def test_relabelling_keeps_all_but_the_format():
    name = f"{LAYER}.{MARKER}"
    given = marker(marked_state()[name])
    found = marker(compat.relabel(dict(marked_state()))[name])
    assert found == given | {"format": compat.loadable_name(W6A8())} and found[KEY]


def test_weight_only_is_not_saved_and_is_undone_without_the_marker():
    network = taken_over(weight_only=True).model.diffusion_model
    assert marked_in(network) == {LAYER}
    assert KEY in marker(copy.deepcopy(network.get_submodule(LAYER)).comfy_quant)
    other = copy.deepcopy(network.single_blocks[0].linear1)
    assert other._full_precision_mm and KEY not in marker(other.comfy_quant)
    assert {name for name, layer in adopted(network).items() if layer._full_precision_mm} == {LAYER}


@pytest.mark.parametrize("stored", [W6A8(32, 256), INT8(0, 256)], ids=str)
@pytest.mark.parametrize("way", ["loaded", "applied"])
def test_a_bank_of_experts_keeps_to_it_too(stored, way):
    weight, name = torch.randn(2, 32, 256), "model.layers.0.mlp.experts.down_proj"
    task = Task(name, "fast", weight.device)
    tensors = stored.encode(weight.flatten(0, 1), task).tensors
    tensors[MARKER] = marker_tensor(stored.marker(2) | {KEY: True})
    bank = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).MoEExperts(2, 256, 32, bias=False)
    if way == "loaded":
        state = with_loadable_banks({f"{name}.{part}": tensor for part, tensor in tensors.items()})
        bank.load_state_dict({"weight": state[f"{name}.weight"]}, strict=False)
        (layer,) = adopted(bank).values()
    else:
        bank.weight = torch.nn.Parameter(weight)
        layer = in_place_of(bank, tensors, None, torch.float32, False)
    x = torch.randn(4, 256)
    assert relative_error(layer.expert_linear(x, 1), x @ layer.weight.dequantize()[32:].T) < 1e-5
    assert marker(layer.comfy_quant) == stored.marker(2) | {KEY: True}
