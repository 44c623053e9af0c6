"""Each patch can be off, by the user's switch or because ComfyUI has changed, and the model still samples."""

import inspect
import shutil
import subprocess
import sys
from functools import cache

import pytest
import torch
from support import convert, needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.ldm.flux.layers
import comfy.ldm.modules.attention
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
from host_support import denoise, flux_lora, ran_int8, run, sample, small, stock_model

from comfy_w6a8.nodes import patch_switches
from comfy_w6a8.nodes.definitions.calibrate import W6A8Calibrate
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.nodes.patches import attention, linear_input_act, pins, qk_norm, targets
from comfy_w6a8.nodes.patches.model_patcher import branches_of
from testbed import ROOT, comfyui
from testbed.conversion import converted
from testbed.flux import with_stock_lora
from testbed.random_models import flux_inputs

pytestmark = pytest.mark.usefixtures("folders")
HEAD_NORM = "diffusion_model.double_blocks.0.img_attn.norm.query_norm"
# The switches of the others leave nothing on such a model, and are tested beside their own tests.
OF_DIFFUSION = patch_switches.PATCHES.keys() - {
    "combined_linear",
    "generation",
    "format_names",
    "short_passes",
    "sdpa_flags",
}
PARTS = {"fused_blocks": {"traced_blocks", "replayed_blocks", "written_blocks"}, "traced_blocks": {"replayed_blocks"}}


@pytest.fixture(autouse=True)
def _a_fresh_host(monkeypatch):
    """As if no model of the pack had been loaded yet."""
    stock = getattr(comfy.ops.linear_input_act, "__wrapped__", comfy.ops.linear_input_act)
    monkeypatch.setattr(comfy.ops, "linear_input_act", stock)
    monkeypatch.setattr(linear_input_act, "install", cache(linear_input_act.install.__wrapped__))
    monkeypatch.setattr(comfy.pinned_memory, "pin_memory", inspect.unwrap(comfy.pinned_memory.pin_memory))
    monkeypatch.setattr(pins, "install", cache(pins.install.__wrapped__))
    monkeypatch.setattr(patch_switches, "_unfit", {})
    monkeypatch.delenv(patch_switches.SWITCH, raising=False)


@cache
def packed_state():
    return converted(small("flux"))


def quantized():
    take_over(model := comfy.sd.load_diffusion_model_state_dict(dict(packed_state())))
    attention.choose_attention(model)
    return model


@cache
def dense_predictions():
    return denoise(stock_model()), denoise(with_stock_lora(stock_model(), flux_lora(0.3)))


def patches_on(model):
    """By what each leaves on a model that has a LoRA."""
    norm = model.get_model_object(HEAD_NORM)
    block = getattr(model.get_model_object("diffusion_model.single_blocks.0"), "w6a8_block", None)
    traces = {
        "model_patcher": branches_of(model),
        "linear_input_act": hasattr(comfy.ops.linear_input_act, "__wrapped__"),
        "pins": hasattr(comfy.pinned_memory.pin_memory, "__wrapped__"),
        "fused_blocks": hasattr(model.model, "w6a8_ledger"),
        "traced_blocks": block and block.tracer,
        "replayed_blocks": block and block.replayer,
        "written_blocks": block and block.guard,
        "attention": attention.chooser_of(model),
        "qk_norm": type(norm).__name__ == "HeadNorm",
        "rope_table": hasattr(model.get_model_object("diffusion_model.pe_embedder"), "w6a8_verdicts"),
        "casts": not norm.comfy_cast_weights,
    }
    assert traces.keys() == OF_DIFFUSION
    return {name for name, trace in traces.items() if trace}


def check_it_runs_without(off):
    model = quantized()
    with_lora = with_stock_lora(model, flux_lora(0.3))
    assert patches_on(with_lora) == OF_DIFFUSION.difference(off, *(PARTS.get(name, ()) for name in off))

    plain, patched = dense_predictions()
    assert relative_error(plain, patched) > 0.15
    assert relative_error(denoise(model), plain) < 0.04
    assert relative_error(denoise(with_lora), patched) < 0.05 and ran_int8(model)
    assert sample(with_lora).isfinite().all()


@pytest.mark.parametrize("name", ["", *patch_switches.PATCHES, "all"])
def test_a_switch_turns_off_its_patch_alone(name, monkeypatch):
    monkeypatch.setenv(patch_switches.SWITCH, name)
    check_it_runs_without(patch_switches.PATCHES.keys() if name == "all" else {name})


def test_the_switch_as_users_write_it(monkeypatch, warnings_said, capsys):
    monkeypatch.setenv(patch_switches.SWITCH, ' "Fused-Blocks; qk_norm, cast" ')
    assert {name for name in patch_switches.PATCHES if not patch_switches.is_on(name)} == {"fused_blocks", "qk_norm"}
    (warning,) = warnings_said()
    assert "'cast', which is no patch" in warning

    assert convert("--doctor", "--device", "cpu") == 0
    printed = capsys.readouterr().out
    assert f"  qk_norm: off, because {patch_switches.SWITCH} names it." in printed and "  casts: on." in printed
    assert all(f"  {name}: o" in printed for name in patch_switches.PATCHES)


def test_every_patch_fits_this_host():
    assert {name: targets.misfit(name) for name in patch_switches.PATCHES} == dict.fromkeys(patch_switches.PATCHES, "")


def with_another_order(stock):
    return lambda linear, x, input_act, residual=None, act_weight=None: stock(linear, x, input_act)


def with_a_new_first_argument(stock):
    return lambda self, reason=None, device_to=None, unpatch_weights=True: stock(
        self, device_to or reason, unpatch_weights
    )


def with_a_renamed_argument(stock):
    return lambda self, x, t, c_concat=None, crossattn=None, *rest, **named: stock(
        self, x, t, c_concat, crossattn, *rest, **named
    )


def with_another_name(stock):
    return lambda self, positions: stock(self, positions)


CHANGES = [
    ("rope_table", comfy.ldm.flux.layers.EmbedND, "forward", with_another_name),
    ("linear_input_act", comfy.ops, "linear_input_act", with_another_order),
    ("linear_input_act", comfy.ops, "INPUT_ACT_EAGER", None),
    ("model_patcher", comfy.model_patcher.ModelPatcherDynamic, "unpatch_model", with_a_new_first_argument),
    ("model_patcher", comfy.model_patcher.ModelPatcher, "clone_has_same_weights", None),
    ("attention", comfy.model_base.BaseModel, "_apply_model", with_a_renamed_argument),
    ("attention", comfy.ldm.modules.attention, "attention_pytorch", None),
]


@pytest.mark.parametrize(("name", "owner", "attribute", "change"), CHANGES, ids=[row[2] for row in CHANGES])
def test_a_patch_whose_target_has_changed_goes_off_with_one_message(
    name, owner, attribute, change, monkeypatch, warnings_said
):
    dense_predictions()
    if change:
        monkeypatch.setattr(owner, attribute, change(getattr(owner, attribute)))
    else:
        monkeypatch.delattr(owner, attribute)
    targets.switch_off_misfits()
    check_it_runs_without({name})
    offloaded = "dequantized at every step, which is slow, because the patch model_patcher is off"  # on a full card
    (warning,) = [warning for warning in warnings_said() if "the patch" in warning and offloaded not in warning]
    assert f"the patch {name} is off" in warning and attribute in warning


def test_the_signatures_of_comfyui_0_42_and_other_packs_wrappers_fit(monkeypatch):
    def newer(linear, x, input_act, act_weight=None, act_eps=0.0, residual=None, residual_scale=None): ...

    monkeypatch.setattr(comfy.ops, "linear_input_act", newer)
    for owner, name in (
        (comfy.model_patcher.ModelPatcher, "unpatch_model"),
        (comfy.model_patcher.ModelPatcher, "patch_weight_to_device"),
    ):
        monkeypatch.setattr(owner, name, lambda self, *args, **kwargs: None)
    misfits = list(filter(targets.misfit, patch_switches.PATCHES))
    monkeypatch.undo()
    assert not misfits


@pytest.mark.slow
def test_starting_checks_the_targets_and_a_stock_model_finds_comfyui_untouched():
    script = """
import asyncio, sys, torch
sys.path.append("tests")
from testbed import comfyui
comfyui.start()
import comfy.ops, comfy.model_patcher, comfy.ldm.modules.attention as attention, comfy.ldm.flux.layers as flux
del attention.attention_pytorch
owners = comfy.ops, attention, comfy.model_patcher.ModelPatcher, flux.SingleStreamBlock
before = [dict(vars(owner)) for owner in owners]

import comfy_w6a8
asyncio.run(comfy_w6a8.comfy_entrypoint())
from comfy_w6a8.nodes import patch_switches
assert [name for name in patch_switches.PATCHES if not patch_switches.is_on(name)] == ["attention"]

from host_support import sample, stock_model
with torch.inference_mode():
    sample(stock_model())
assert before == [dict(vars(owner)) for owner in owners]
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.slow
def test_the_doctor_checks_the_patches_against_the_comfyui_around_it(tmp_path):
    host = comfyui.find()
    for name in ("comfyui_version.py", "node_helpers.py", "folder_paths.py"):
        shutil.copy(host / name, tmp_path)
    shutil.copytree(host / "comfy", tmp_path / "comfy", ignore=shutil.ignore_patterns("*.json", "*.txt", "*.model"))
    with (tmp_path / "comfy" / "ops.py").open("a") as file:
        file.write("\ndel INPUT_ACT_EAGER\n")
    pack = tmp_path / "custom_nodes" / "comfy-w6a8"
    for folder in ("nodes", "ops", "kernels"):
        shutil.copytree(ROOT / folder, pack / folder)
    shutil.copy(ROOT / "__init__.py", pack)

    command = [sys.executable, "-m", "nodes.quantize", "--doctor", "--device", "cpu"]
    printed = subprocess.run(command, cwd=pack, check=True, capture_output=True, text=True).stdout
    assert "  linear_input_act: off, because this ComfyUI has no comfy.ops.INPUT_ACT_EAGER." in printed
    assert printed.count(": on.") == len(patch_switches.PATCHES) - 1 and "not checked" not in printed


def test_calibration_unfuses_only_the_model_that_it_records():
    recorded, other = quantized(), quantized()
    recording, _ = run(W6A8Calibrate, name="mine", model=recorded)
    layers = [model.get_model_object("diffusion_model.double_blocks.0.img_mlp.2") for model in (recorded, other)]
    fused, wrapper = [], comfy.ops.linear_input_act

    def between_steps(apply_model, call):
        x = call["input"].new_ones(3, 1024, dtype=torch.bfloat16)
        for layer in layers:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(layer, "run", lambda x, *rest: fused.append(rest[3] is not None) or x, raising=False)
                comfy.ops.linear_input_act(layer, x, "gelu_tanh")
        other.model.apply_model(**flux_inputs(other))
        return apply_model(call["input"], call["timestep"], **call["c"])

    recording.set_model_unet_function_wrapper(between_steps)
    recording.set_additional_models("other", [other])
    sample(recording)
    assert fused == [False, True] * 2
    assert not recorded.model.w6a8_ledger.written
    assert other.model.w6a8_ledger.written and not other.model.w6a8_ledger.traced
    assert comfy.ops.linear_input_act is wrapper
    sample(recorded)
    assert recorded.model.w6a8_ledger.written


@pytest.mark.usefixtures("without_dynamic_vram")
def test_calibration_passes_on_the_calls_of_a_stock_model(monkeypatch):
    recorded, other = (comfy.ops.disable_weight_init.Linear(8, 8) for _ in range(2))
    passed_on = []
    monkeypatch.setattr(comfy.ops, "linear_input_act", lambda linear, x, input_act: passed_on.append(linear))
    with linear_input_act.called_as_modules([recorded]):
        assert recorded.comfy_force_forward and not getattr(other, "comfy_force_forward", False)
        for layer in (recorded, other):
            comfy.ops.linear_input_act(layer, torch.ones(2, 8), "gelu_tanh")
    assert passed_on == [other] and "comfy_force_forward" not in vars(recorded)


def test_the_head_norm_notices_cancel(monkeypatch):
    monkeypatch.setattr(qk_norm, "_fits", lambda x: True)  # its own path, on a CPU too
    norm = quantized().get_model_object(HEAD_NORM)
    x = torch.randn(1, 2, 3, 128).to(norm.weight)
    assert relative_error(norm(x), torch.nn.functional.rms_norm(x, (128,), norm.weight)) < 0.01
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        norm(x)
