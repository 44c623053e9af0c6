"""What a budget had room for loads, converts and is saved as it was made."""

import pytest
import torch
from safetensors.torch import load_file
from support import convert, needs_host, save

from testbed.metrics import relative_error

needs_host()

from host_support import run, sample, six_bit_layers, small, stock_model

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.ops.formats import W6A8
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan, size_range
from comfy_w6a8.ops.sources import open_source


@pytest.fixture
def flux(folders):
    return save(small("flux"), folders / "diffusion_models" / "flux.safetensors")


@pytest.fixture
def roomy(flux):
    path = flux.with_stem("roomy")
    assert convert(flux, "-o", path, "--budget", "1GB") == 0
    return path


def saved(model, folders):
    return folders / "output" / W6A8Save.execute(model=model).ui["text"][0]


def same_tensors(path, other):
    first, second = load_file(path), load_file(other)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_a_file_with_no_quantized_layer_stays_so_through_loads_and_saves(flux, roomy, folders):
    path = roomy
    for _ in range(2):
        model = run(W6A8ModelLoader, unet_name=path.name)
        assert not six_bit_layers(model)
        path = saved(model, folders)
        assert same_tensors(path, flux)
    assert relative_error(sample(model), sample(stock_model())) < 0.003  # a GPU has a kernel for its QK norms


def test_a_model_that_was_loaded_under_a_large_budget_is_saved_as_it_ran(flux, folders):
    path = saved(run(W6A8ModelLoader, unet_name=flux.name, budget="1GB"), folders)
    assert same_tensors(path, flux) and not six_bit_layers(run(W6A8ModelLoader, unet_name=path.name))


def test_a_file_of_int8_and_unquantized_layers_stays_so(flux, folders):
    budget = size_range(open_source(flux), Options())[1] - 1_000_000
    path = flux.with_stem("mixed")
    assert convert(flux, "-o", path, "--budget", f"{budget}B") == 0
    assert {layer.format.name for layer in open_source(path).stored.values()} == {"int8_tensorwise"}
    assert same_tensors(saved(run(W6A8ModelLoader, unet_name=path.name), folders), path)


def test_a_format_or_a_smaller_budget_still_quantizes_it(flux, roomy):
    planned = make_plan(open_source(roomy, target="w6a8"), Options(format="w6a8")).conversions()
    assert planned.keys() == make_plan(open_source(flux), Options()).conversions().keys()
    assert {chosen.name for _, chosen in planned.values()} == {W6A8.name}

    least, most = size_range(source := open_source(roomy), Options())
    assert least < 0.7 * most
    assert make_plan(source, Options(budget=least)).file_size(source) <= least
