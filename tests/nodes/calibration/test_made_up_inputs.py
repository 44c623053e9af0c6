"""Every family runs on inputs that are found from the model alone, and its modulation layers get their rows."""

import re
import types

import pytest
import torch
from support import needs_host

needs_host()

import comfy.model_detection
from host_support import sample, stock_model

from comfy_w6a8.nodes.calibration import gathering, made_up_inputs, prompt_runs, recording, timestep_sweep
from comfy_w6a8.nodes.host import stand_ins
from comfy_w6a8.nodes.host.progress import Stretch
from comfy_w6a8.ops.calibration.coverage import quantized_layers
from comfy_w6a8.ops.calibration.stats_file import Statistics
from comfy_w6a8.ops.quantize.hessian import MIN_ROWS
from testbed import released_shapes
from testbed.families import FAMILIES
from testbed.metrics import relative_error

QUICK = ("chroma", "ltx_av", "minimax_h3", "sdxl")
# These read a reference picture, stand between the text encoder and the conditioning, or are the second half of
# Anima's modulation, whose input is each block's own.
UNREACHED = re.compile(r"k_img|v_img|embeddings_connector|adaln_modulation_\w+\.2$")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES])
def test_every_layer_of_a_family_gets_enough_rows(name, small_pictures):
    model = FAMILIES[name].load(FAMILIES[name].state(), dtype=torch.float32)
    with gathering.temporary_folder() as folder:
        (path,) = gathering.gather(model, prompt_runs.runs_for(model), folder, Stretch()).files.values()
        rows = Statistics(path).rows
    layers = quantized_layers(recording.shapes_of(model.model.diffusion_model))
    short = [layer for layer in layers if rows.get(layer, 0) < MIN_ROWS and not UNREACHED.search(layer)]
    assert layers and not short


def test_no_direction_counts_as_silent_because_the_made_up_prompts_missed_it(small_pictures):
    """A modulation layer's inputs span only a few directions."""
    model = stock_model()
    with gathering.temporary_folder() as folder:
        (path,) = gathering.gather(model, prompt_runs.runs_for(model), folder, Stretch()).files.values()
        energies = torch.linalg.eigvalsh(
            Statistics(path).hessian("single_blocks.0.modulation.lin", torch.device("cpu"))
        )
    assert 0.05 < energies.min() / energies.mean() < 0.3


def test_importance_is_measured_with_text_but_without_a_pooled_vector():
    model, calls = stock_model(), []
    run = prompt_runs.runs_for(model).short_run(model)
    with model.model.diffusion_model.register_forward_pre_hook(
        lambda _, __, named: calls.append(named), with_kwargs=True
    ):
        run()
    assert calls and all(call["context"].std() > 0.5 and not call["y"].any() for call in calls)


@pytest.mark.parametrize(
    ("name", "width"),
    [("MiniMax-H3", 5120), ("LTX-2.3 22B", 6144), ("Krea 2", 30720), ("Qwen-Image", 3584), ("Ideogram 4", 53248)],
)
def test_the_prompt_of_a_released_model_is_among_the_first_tries(name, width):
    state = stand_ins.state_of(source := released_shapes.MODELS[name]())
    config = comfy.model_detection.model_config_from_unet(state, "", metadata=source.metadata)
    config.custom_operations = stand_ins.Operations
    config.set_inference_dtype(torch.bfloat16, None)
    model = types.SimpleNamespace(model=config.get_model(state, "", device=stand_ins.META))
    assert width in [shape.width for shape in made_up_inputs.prompt_shapes(model)][:40]


def test_the_sweep_gives_the_rows_that_whole_steps_would_unless_it_is_switched_off(monkeypatch):
    model = stock_model()
    network, swept, whole = model.model.diffusion_model, {}, []
    layers = {name: network.get_submodule(name) for name in quantized_layers(recording.shapes_of(network))}
    sweep = timestep_sweep.TimestepSweep(network, layers, kept_steps=1)
    last = network.single_blocks[0].modulation.lin
    with sweep.watching(), last.register_forward_pre_hook(lambda module, inputs: whole.append(inputs[0].clone())):
        sample(model)

    later = []
    with network.double_blocks[0].img_attn.qkv.register_forward_pre_hook(lambda *_: later.append(1)):
        sweep.run(torch.tensor([1.0]), swept.__setitem__)  # the first step's timestep, from the second step
    assert set(swept) == {name for name in layers if "mod" in name} and len(swept) == 3 and not later
    assert relative_error(swept["single_blocks.0.modulation.lin"], whole[0]) < 1e-6 < relative_error(*whole)

    monkeypatch.setenv("COMFY_W6A8_DISABLE_PATCHES", "short_passes")
    swept.clear()
    sweep.run(torch.tensor([1.0]), swept.__setitem__)
    assert not swept
