import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.calibration import sensitivity, stats_file
from comfy_w6a8.ops.formats import W6A8, Entry
from comfy_w6a8.ops.formats.decoding import LayerTensors
from comfy_w6a8.ops.quantize.encoding import Task

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def linear(bias=False):
    layer = nn.Linear(256, 256, bias=bias).requires_grad_(False)
    nn.init.normal_(layer.weight, std=1 / 16)
    return layer


def measure(layers, run, hessians=None, unseen=0.0):
    return sensitivity.measure(layers, hessians or {}, run, lambda done, total: None, unseen)


@pytest.mark.parametrize("device", DEVICES)
def test_a_layer_costs_its_share_of_the_output_in_few_runs(device):
    """Side by side, independent layers add up in squares, so each one's share is known."""
    roles = {"quiet": 0.3, "usual": 1, "loud": 3}
    gains = {f"blocks.{i}.{role}": gain * (4 if i == 0 else 1) for i in range(12) for role, gain in roles.items()}
    layers, x, runs = {name: linear().to(device) for name in gains}, torch.randn(64, 256, device=device), []

    def run():
        runs.append(None)
        return [sum(gain * layers[name](x) for name, gain in gains.items())]

    found = measure(layers | {"blocks.0.idle": linear()}, run)
    whole = sum(gain**2 for gain in gains.values())
    assert found == pytest.approx({name: gain**2 / whole for name, gain in gains.items()}, rel=0.15)
    assert len(runs) == 2 + 3 + 7
    assert not any(layer._forward_hooks for layer in layers.values())


def test_the_noise_follows_each_row_and_not_the_bias():
    layer, x = linear(bias=True), torch.randn(64, 256)
    layer.weight[:128] *= 10
    layer.bias.fill_(1000)
    found = measure({"blocks.0.a": layer}, lambda: [(layer(x) - 1000)[:, 128:]])
    assert found["blocks.0.a"] == pytest.approx(1, rel=0.15)


def test_rounding_that_any_change_reshuffles_is_not_laid_on_a_layer():
    """It is as large here as the answer to the noise."""
    layer, x, runs = linear(), torch.randn(64, 256), iter(range(99))

    def run():
        return [layer(x) + 0.05 * torch.randn(64, 256, generator=torch.Generator().manual_seed(next(runs) + 1000))]

    assert measure({"a": layer}, run)["a"] == pytest.approx(1, rel=0.15)


def test_it_foretells_what_gptq_leaves():
    layer, mixing = linear(), torch.randn(256, 256) * torch.logspace(0, -3, 256)[:, None]
    x = torch.randn(1024, 256) @ mixing
    hessian = (x.T @ x)[None]
    found = [measure({"a": layer}, lambda: [layer(x)], hessians)["a"] for hessians in ({}, {"a": hessian})]

    chosen, real = W6A8(16, 256), []
    for inputs in (None, hessian):
        tensors, _ = chosen.encode(layer.weight, Task("a", "fast", torch.device("cpu"), hessian=inputs))
        held = LayerTensors("a", {part: Entry.of(tensor) for part, tensor in tensors.items()})
        rounded = held.entry(chosen.decode(held)).read().float()
        real.append(float(((x @ rounded.T - layer(x)).norm() / layer(x).norm() / chosen.typical_error) ** 2))
    assert real[1] < real[0] / 3
    assert found == pytest.approx(real, rel=0.25)
    half_unseen = measure({"a": layer}, lambda: [layer(x)], {"a": hessian}, unseen=0.5)["a"]
    assert half_unseen == pytest.approx(sum(real) / 2, rel=0.15)


def test_it_leaves_the_users_seed_and_repeats_itself():
    layer, x = linear(), torch.randn(8, 256)
    state = torch.get_rng_state()
    assert measure({"a": layer}, lambda: [layer(x)]) == measure({"a": layer}, lambda: [layer(x)])
    assert torch.equal(torch.get_rng_state(), state)


def test_an_output_that_is_not_finite_measures_nothing():
    layer = linear()
    assert measure({"a": layer}, lambda: [layer(torch.full((8, 256), math.nan))]) == {}


def test_cancel_takes_the_hooks_off():
    def cancel(done, total):
        raise KeyboardInterrupt

    layer = linear()
    with pytest.raises(KeyboardInterrupt):
        sensitivity.measure({"a": layer}, {}, lambda: [layer(torch.ones(1, 256))], cancel)
    assert not layer._forward_hooks


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 15)), min_size=1, max_size=3))
def test_any_model_takes_few_runs_and_each_layer_has_one_role_and_one_band(stacks):
    sizes = {
        f"stack{s}.{block}.mlp.{part}": 1 + part
        for s, (blocks, parts) in enumerate(stacks)
        for block in range(blocks)
        for part in range(parts)
    }
    roles, bands = sensitivity.roles(sizes), sensitivity.bands(sizes)
    assert 2 + len(roles) + len(bands) <= sensitivity.MOST_RUNS and all(roles) and all(bands)
    assert sorted(layer for role in roles for layer in role) == sorted(sizes)
    assert [layer for band in bands for layer in band] == list(sizes)
    assert len(roles) == min(sum(parts for _, parts in stacks), 24)
    assert (len(bands[0]), len(bands[-1])) == (stacks[0][1], stacks[-1][1])


def add_run(path, **more):
    stats_file.add_run(path, {"a": (256, 256)}, {}, {"a": torch.eye(256)[None]}, {"a": 300}, **more)


def test_the_file_keeps_them_through_later_runs(tmp_path):
    add_run(path := tmp_path / "stats.safetensors")
    assert stats_file.Statistics(path).sensitivities == {}
    add_run(path, sensitivities={"a": 0.25})
    add_run(path)
    assert stats_file.Statistics(path).sensitivities == {"a": 0.25}


@pytest.mark.parametrize("damaged", [{"a": -1}, {"a": math.nan}, {"a": math.inf}, {"a": "1"}, [1]])
def test_damaged_ones_are_refused(tmp_path, damaged):
    add_run(path := tmp_path / "stats.safetensors")
    about = {"version": 1, "runs": 1, "layers": {"a": [256, 256, 300]}, "sensitivities": damaged}
    save_file(load_file(path), bad := tmp_path / "bad.safetensors", {stats_file.KEY: json.dumps(about)})
    with pytest.raises(W6A8Error, match="damaged"):
        stats_file.Statistics(bad)
