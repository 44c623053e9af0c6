"""Calibration on the built-in prompts, in a real ComfyUI. The models have random weights."""

import json
import re
from functools import cache

import pytest
import torch
from support import header_of, needs_gpu, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.model_management
from host_support import encode, run, sample, small, stock_model

from comfy_w6a8.nodes.calibration.prompt_runs import EncoderRuns
from comfy_w6a8.nodes.definitions.calibrate import W6A8Calibrate
from comfy_w6a8.nodes.definitions.inspection import W6A8Inspect
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.calibration import prompts
from comfy_w6a8.ops.calibration.stats_file import Statistics
from comfy_w6a8.ops.quantize.hessian import MIN_ROWS
from testbed import random_encoders

LATENT = {"samples": torch.zeros(1, 16, 16, 16)}


@cache
def t5():
    """Like a trained one, it has a few directions that carry most of its input."""
    encoder, generator = random_encoders.t5_xxl(**random_encoders.SMALL_T5), torch.Generator().manual_seed(1)
    table = encoder.state["shared.weight"].float()
    encoder.state["shared.weight"] = (table[:, :16] @ torch.randn(16, 256, generator=generator) + table).half()
    return encoder


def record_in(folders, **subject):
    (name,) = run(W6A8Save, **subject)["text"]
    return json.loads(header_of(folders / "output" / name)["comfy_w6a8"])


def test_the_prompts_are_varied_and_some_are_held_back():
    everything = prompts.CALIBRATION + prompts.HELD_BACK
    assert len(set(everything)) == len(everything) >= 64 and len(prompts.HELD_BACK) == 8
    assert sum(not prompt.isascii() for prompt in prompts.CALIBRATION) >= 6


@pytest.mark.slow
def test_an_encoder_calibrates_by_itself(folders):
    _, dense = run(W6A8Calibrate, name="mine", clip=t5().load())
    result = W6A8QuantizeTextEncoder.execute(clip=dense, auto_calibrate="always")
    summary, verdict = result.ui["text"]
    assert "14 of 14 calibrated" in summary and verdict.startswith("Calibrated on 64 built-in prompts")
    assert not list(folders.glob("output/calibration/*"))  # the user's own recording gets none of them

    clip, plain = result.args[0], run(W6A8QuantizeTextEncoder, clip=dense, auto_calibrate="never")
    shown = [float(figure) / 100 for figure in re.findall(r"(\d+\.\d+)%", verdict)]
    expected = [encode(t5().load(), prompt) for prompt in prompts.HELD_BACK]
    for subject, figure in zip((clip, plain), shown, strict=True):
        errors = map(relative_error, (encode(subject, prompt) for prompt in prompts.HELD_BACK), expected)
        assert sum(errors) / 8 == pytest.approx(figure, abs=1e-4)
    assert shown[0] < 0.9 * shown[1]

    inspected = W6A8Inspect.execute(clip=clip).ui["w6a8"][0]
    assert "14 of 14 calibrated" in inspected["summary"] and "alibrat" not in inspected["recommendation"]
    assert all(check["passed"] for check in inspected["checks"] if check["name"] == "calibration")
    assert record_in(folders, clip=clip)["calibration"]


@pytest.mark.slow
def test_statistics_that_do_harm_are_dropped(folders, monkeypatch):
    def record_noise(self, subject, has_enough, progress):
        for module in subject.cond_stage_model.modules():
            if isinstance(module, torch.nn.Linear):
                sizes = torch.randn(module.in_features).mul(3).exp()
                module(torch.randn(512, module.in_features) * sizes)
        return 1

    monkeypatch.setattr(EncoderRuns, "record", record_noise)
    dense = t5().load()
    result = W6A8QuantizeTextEncoder.execute(clip=dense, auto_calibrate="always")
    assert "calibrated" not in result.ui["text"][0] and "gained nothing" in result.ui["text"][1]
    plain = run(W6A8QuantizeTextEncoder, clip=dense, auto_calibrate="never")
    assert torch.equal(encode(result.args[0]), encode(plain))
    assert not record_in(folders, clip=result.args[0])["calibration"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, it calibrates")
def test_without_a_gpu_the_default_says_that_it_does_not_calibrate():
    result = W6A8QuantizeTextEncoder.execute(clip=t5().load())
    assert "slow without a GPU" in result.ui["text"][1]
    again = W6A8QuantizeTextEncoder.execute(clip=result.args[0], auto_calibrate="always").ui
    assert len(again["text"]) == 1 and "load the original with Load CLIP" in again["warnings"][-1]


@needs_gpu
def test_with_a_gpu_the_default_calibrates_and_gains():
    result = W6A8QuantizeTextEncoder.execute(clip=t5().load())
    plain = run(W6A8QuantizeTextEncoder, clip=t5().load(), auto_calibrate="never")
    assert "14 of 14 calibrated" in result.ui["text"][0]
    expected = encode(t5().load())
    assert relative_error(encode(result[0]), expected) < relative_error(encode(plain), expected)


def test_cancel_stops_the_recording_and_leaves_no_hooks():
    clip, calls = t5().load(), []
    layer = clip.cond_stage_model.t5xxl.transformer.encoder.block[0].layer[0].SelfAttention.q

    def cancel_while_recording(module, inputs):
        calls.append(len(module._forward_pre_hooks) > 1)
        comfy.model_management.interrupt_current_processing(calls[-1])

    layer.register_forward_pre_hook(cancel_while_recording)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        W6A8QuantizeTextEncoder.execute(clip=clip, auto_calibrate="always")
    assert calls.count(True) == 1 and len(layer._forward_pre_hooks) == 1


@pytest.mark.slow
def test_a_diffusion_model_calibrates_from_a_clip_and_a_latent(bar):
    dense = stock_model()
    result = W6A8QuantizeModel.execute(model=dense, clip=t5().load(), latent=LATENT, calibration_steps=2)
    summary, verdict = result.ui["text"]
    assert "13 of 13 calibrated" in summary and verdict.startswith("Calibrated on 8 built-in prompts")
    assert bar.is_one_sweep()
    assert "plain search" not in str(result.ui.get("warnings"))
    assert relative_error(sample(result.args[0]), sample(dense)) < 0.05


def test_a_model_calibrates_with_no_other_input(bar, small_pictures):
    summary, verdict = W6A8QuantizeModel.execute(model=stock_model(), calibrate=True).ui["text"]
    assert "13 of 13 calibrated" in summary and re.match(r"Calibrated on \d made-up prompts", verdict)
    assert bar.is_one_sweep()


def test_a_model_from_the_packs_loader_is_not_passed_over_in_silence(folders):
    save(small("flux"), folders / "diffusion_models" / "flux.safetensors")
    loaded = run(W6A8ModelLoader, unet_name="flux.safetensors")
    for inputs in ({"clip": t5().load(), "latent": LATENT}, {"calibrate": True}):
        (warning,) = W6A8QuantizeModel.execute(model=loaded, **inputs).ui["warnings"]
        assert warning.startswith("Not calibrated") and "turn on calibrate there" in warning


def test_calibrate_sweeps_the_timestep_once_and_leaves_the_picture_alone(folders):
    dense = stock_model()
    recording, _ = run(W6A8Calibrate, name="mine", model=dense)
    path = folders / "output" / "calibration" / "mine.diffusion_model.safetensors"
    assert torch.equal(sample(recording), sample(dense))
    first = Statistics(path).rows["single_blocks.0.modulation.lin"]
    sample(recording, pooled_output=torch.ones(1, 256))
    assert first > MIN_ROWS and Statistics(path).rows["single_blocks.0.modulation.lin"] == first + 2


def test_a_clip_that_is_missing_or_of_another_model_is_named():
    with pytest.raises(W6A8Error, match="Connect the CLIP too"):
        run(W6A8QuantizeModel, model=stock_model(), latent=LATENT)
    with pytest.raises(W6A8Error, match="does not run on a plain prompt"):
        run(W6A8QuantizeModel, model=stock_model("wan"), clip=t5().load(), latent=LATENT)


def test_calibrate_says_how_many_runs_are_missing_and_too_few_are_refused():
    dense = t5().load()
    dense.set_tokenizer_option("t5xxl_min_length", 1)
    first = W6A8Calibrate.execute(name="mine", clip=dense)
    assert "nothing is recorded yet" in first.ui["text"][0]
    for prompt in ("a red fox in deep snow", "one two three four five six seven eight"):
        encode(first.args[1], prompt)  # 17 tokens in all. The first layers see the same end token in both
    shown = W6A8Calibrate.execute(name="mine", clip=dense).ui["text"]
    assert "0 of 14 layers have enough rows after 2 runs: about 30 more" in shown[0]
    with pytest.raises(W6A8Error, match=r"no layer would be calibrated.*about 30 more runs"):
        run(W6A8QuantizeTextEncoder, clip=dense, calibration="mine")
    encode(first.args[1], " ".join(map(str, range(300))))
    assert (
        "14 of 14 layers have enough rows after 3 runs: ready"
        in W6A8Calibrate.execute("mine", clip=dense).ui["text"][0]
    )
