"""A saved model samples as it did, and Save names what no file can hold."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from source_support import under
from support import convert, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.hooks
import comfy.sample
import comfy.sd
import comfy.supported_models
from comfy.taesd.taesd import TAESD
from comfy_extras import nodes_model_advanced as advanced
from comfy_extras.nodes_model_merging import CheckpointSave, ModelSave
from host_support import flux_lora, run, stock_model

from comfy_w6a8.nodes.definitions.calibrate import W6A8Calibrate
from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import unsaved
from testbed.families import FAMILIES
from testbed.random_models import clip_module, randomise

pytestmark = pytest.mark.usefixtures("folders")
MARKERS = {
    "eps": {},
    "v": {"v_pred": torch.empty(0)},
    "ztsnr": {"v_pred": torch.empty(0), "ztsnr": torch.empty(0)},
    "edm v": {"edm_vpred.sigma_max": torch.tensor(90.0), "edm_vpred.sigma_min": torch.tensor(0.01)},
    "playground": {"edm_mean": torch.zeros(1, 4, 1, 1), "edm_std": torch.ones(1, 4, 1, 1)},
}


def discrete(sampling, zsnr=False):
    return lambda model: advanced.ModelSamplingDiscrete().patch(model, sampling, zsnr)[0]


def edm(sampling, sigma_max, sigma_min=0.002):
    return lambda model: advanced.ModelSamplingContinuousEDM().patch(model, sampling, sigma_max, sigma_min)[0]


NODES = {
    "eps": discrete("eps"),
    "v": discrete("v_prediction"),
    "ztsnr": discrete("v_prediction", zsnr=True),
    "edm v": edm("v_prediction", 90.0, 0.01),
    "playground": edm("edm_playground_v2.5", 80.0),
}


@cache
def _weights():
    return under("model.diffusion_model", FAMILIES["sdxl"].state()) | under(
        "first_stage_model", randomise(TAESD(latent_channels=4), torch.half)
    )


@pytest.fixture
def sdxl(folders, monkeypatch):
    """Loads a small SDXL checkpoint with the given markers. ComfyUI is told to know SDXL at that size."""
    monkeypatch.setattr(comfy.supported_models.SDXL, "unet_config", {"model_channels": 64, "adm_in_channels": 2816})

    def load(kind):
        path = save(_weights() | MARKERS[kind], folders / "checkpoints" / "sdxl.safetensors")
        model, _, vae, _ = comfy.sd.load_checkpoint_guess_config(str(path))
        return model, vae

    return load


def sample(model):
    generator = torch.Generator().manual_seed(3)
    noise, text, pooled = (torch.randn(s, generator=generator) for s in ((1, 4, 8, 8), (1, 8, 256), (1, 1280)))
    prompt = [[text, {"pooled_output": pooled}]]
    return comfy.sample.sample(model, noise, 2, 1.0, "euler", "simple", prompt, prompt, noise * 0, disable_pbar=True)


def saved(folders, **inputs):
    shown = run(W6A8Save, **inputs)
    return folders / "output" / shown["text"][0], " ".join(shown.get("warnings", []))


def markers_of(path):
    return {name: t for name, t in load_file(path).items() if not name.startswith(("model.", "first_stage_model."))}


@pytest.mark.parametrize(
    ("source", "node"),
    [*((kind, None) for kind in MARKERS), *(("eps", kind) for kind in list(NODES)[1:]), ("ztsnr", "eps"),
     ("ztsnr", "v"), ("edm v", "eps")],
)  # fmt: skip
def test_the_file_samples_as_the_model_did(folders, sdxl, source, node):
    model, vae = sdxl(source)
    model = run(W6A8QuantizeModel, model=NODES[node](model) if node else model, format="int8")
    expected = sample(model)
    (alone, said), (bundle, also_said) = saved(folders, model=model), saved(folders, model=model, vae=vae)
    assert not said and not also_said
    assert markers_of(bundle).keys() == MARKERS[node or source].keys() and convert("--verify", bundle) == 0
    for loaded in (
        run(W6A8ModelLoader, unet_name=alone.name),
        run(W6A8CheckpointLoader, ckpt_name=bundle.name)[0],
        comfy.sd.load_diffusion_model(str(alone)),
        comfy.sd.load_checkpoint_guess_config(str(bundle))[0],
    ):
        assert relative_error(sample(loaded), expected) < 0.02
        sigmas = (m.get_model_object("model_sampling").sigmas.cpu() for m in (loaded, model))
        torch.testing.assert_close(*sigmas, rtol=1e-5, atol=0)


@pytest.mark.parametrize("source", ["eps", "v", "ztsnr", "edm v"])  # ComfyUI saves Playground as if it were "edm v"
def test_the_tensors_are_those_that_comfyui_saves(folders, sdxl, source):
    model, vae = sdxl(source)
    CheckpointSave().save(model, None, vae, "stock/checkpoint")
    ModelSave().save(model, "stock/model")
    whole = run(W6A8QuantizeModel, model=model, budget="1GB")
    bundle, alone = (load_file(saved(folders, model=whole, **inputs)[0]) for inputs in ({"vae": vae}, {}))
    theirs = [
        load_file(folders / "output" / "stock" / f"{name}_00001_.safetensors") for name in ("checkpoint", "model")
    ]
    theirs[1] = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in theirs[1].items()}
    torch.testing.assert_close([bundle, alone], theirs, check_dtype=False, rtol=0.004, atol=1e-6)


@pytest.mark.parametrize(
    ("source", "node", "lost", "markers"),
    [
        ("v", discrete("lcm"), "type of prediction", "v"),
        ("eps", edm("edm", 120.0), "type of prediction", "eps"),
        ("playground", discrete("eps"), "type of prediction", "playground"),
        ("v", discrete("eps", zsnr=True), "noise schedule", "eps"),
        ("eps", edm("edm_playground_v2.5", 120.0), "noise schedule", "playground"),
    ],
)
def test_sampling_that_no_file_holds_is_named_and_its_node_brings_it_back(folders, sdxl, source, node, lost, markers):
    model, vae = sdxl(source)
    model = node(run(W6A8QuantizeModel, model=model, format="int8"))
    path, said = saved(folders, model=model, vae=vae)
    assert f"can hold its {lost}" in said and markers_of(path).keys() == MARKERS[markers].keys()
    assert relative_error(sample(node(run(W6A8CheckpointLoader, ckpt_name=path.name)[0])), sample(model)) < 0.02


def test_other_families_hold_no_sampling(folders):
    flux = run(W6A8QuantizeModel, model=stock_model(), format="int8")

    def shifted(side):
        return advanced.ModelSamplingFlux().patch(flux, 1.15, 0.5, side, side)[0]

    assert "its shift of 0.63" in saved(folders, model=shifted(512))[1]
    path, said = saved(folders, model=discrete("v_prediction")(flux))
    assert "its type of prediction" in said and "v_pred" not in load_file(path)
    wan = run(W6A8QuantizeModel, model=stock_model("wan"), format="int8")
    usual, other = (advanced.ModelSamplingSD3().patch(wan, shift)[0] for shift in (8.0, 5.0))
    assert not saved(folders, model=usual)[1] and "its shift of 5." in saved(folders, model=other)[1]


def test_other_changes_to_a_model_are_named(folders):
    model, _ = run(W6A8Calibrate, name="mine", model=run(W6A8QuantizeModel, model=stock_model(), format="int8"))
    assert not saved(folders, model=model)[1]

    model = advanced.RescaleCFG().patch(model, 0.7)[0]
    model.set_model_attn1_patch(lambda *inputs: inputs)
    model.add_wrapper_with_key("diffusion_model", "teacache", lambda executor, *inputs: executor(*inputs))
    for block in ("double_blocks.0", "single_blocks.0"):
        model.add_object_patch(f"diffusion_model.{block}.forward", print)
    model.add_hook_patches(comfy.hooks.create_hook_lora(flux_lora(), 1, 0).hooks[0], {})
    said = saved(folders, model=model)[1]
    names = ("sampler_cfg_function", "attn1_patch", "teacache", "double_blocks.*.forward", "hooks")
    assert "changes to the MODEL" in said and [name for name in names if name not in said] == []


def test_changes_to_a_text_encoder_are_named(warnings_said):
    _, clip = run(
        W6A8Calibrate, name="mine", clip=comfy.sd.load_text_encoder_state_dicts([randomise(clip_module(), torch.half)])
    )
    unsaved.warn_of_changes(clip)
    assert not warnings_said()
    clip.clip_layer(-2)
    clip.set_tokenizer_option("l_min_length", 1)
    unsaved.warn_of_changes(clip)
    assert "changes to the CLIP: the stop at layer -2, l_min_length." in warnings_said()[0]
