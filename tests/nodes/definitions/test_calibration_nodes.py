"""Calibrate, budgets, Inspect and Compare in a real ComfyUI. The models have random weights."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import convert, has_free_vram, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.model_management
import comfy.sd
from host_support import encode, run, sample, six_bit_layers, small, stock_model

from comfy_w6a8.nodes.definitions import calibrate
from comfy_w6a8.nodes.definitions.calibrate import W6A8Calibrate
from comfy_w6a8.nodes.definitions.compare import W6A8Compare
from comfy_w6a8.nodes.definitions.inspection import W6A8Inspect
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.calibration.stats_file import Statistics
from testbed import random_models

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "double_blocks.0.img_attn.qkv"
CPU = torch.device("cpu")


def statistics(folders, name="mine", network="diffusion_model"):
    return Statistics(folders / "output" / "calibration" / f"{name}.{network}.safetensors")


def prompt(number):
    return {"pooled_output": torch.randn(1, 256, generator=torch.Generator().manual_seed(number))}


def record(model, name="mine", runs=2):
    recording, _ = run(W6A8Calibrate, name=name, model=model)
    return [sample(recording, **prompt(number)) for number in range(runs)][-1]


def inspect(**inputs):
    result = W6A8Inspect.execute(**inputs)
    return json.loads(json.dumps(result.ui["w6a8"], allow_nan=False))[0], result.args[0]


def compare(a, b):
    generator = torch.Generator().manual_seed(9)
    text = [[torch.randn(1, 8, 256, generator=generator), {"pooled_output": torch.randn(1, 256, generator=generator)}]]
    latent = {"samples": torch.zeros(1, 16, 16, 16)}
    return W6A8Compare.execute(model_a=a, model_b=b, conditioning=text, latent=latent, steps=3).ui["w6a8"][0]


def saved(folders, **subject):
    return [folders / "output" / name for name in run(W6A8Save, **subject)["text"]]


@pytest.fixture
def t5(folders):
    path = save(small("t5"), folders / "text_encoders" / "t5.safetensors")
    return comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)


def test_runs_add_up_and_only_the_wrapped_model_records(folders):
    dense = stock_model()
    expected = sample(dense, **prompt(0))
    assert torch.equal(record(dense, runs=1), expected)
    once = statistics(folders)
    first = once.hessian(LAYER, CPU)
    assert (once.runs, once.rows[LAYER]) == (1, 2 * 64)
    sample(dense)
    record(dense, runs=2)
    sample(run(W6A8Calibrate, name="second", model=dense)[0], **prompt(1))
    twice = statistics(folders)
    assert (twice.runs, twice.rows[LAYER]) == (2, 4 * 64)
    second = statistics(folders, "second").hessian(LAYER, CPU)
    assert relative_error(twice.hessian(LAYER, CPU), (first + second) / 2) < 1e-3
    assert not any(module._forward_pre_hooks for module in dense.model.modules())


def test_a_run_that_comes_again_adds_nothing(folders, caplog):
    record(stock_model(), runs=1)
    once = statistics(folders)
    with caplog.at_level("INFO", "comfy_w6a8"):
        for _ in range(3):
            record(stock_model(), runs=1)  # as after a restart
    assert statistics(folders).file == once.file and caplog.text.count("The last run added no new rows") == 3
    assert "ready" not in W6A8Calibrate.execute(name="mine", model=stock_model()).ui["text"][0]
    record(stock_model(), runs=2)
    rows = statistics(folders).rows
    assert (rows[LAYER], rows["txt_in"]) == (2 * once.rows[LAYER], 8)  # the 8 text tokens never change


def test_a_text_that_comes_again_adds_nothing(folders):
    clip = comfy.sd.load_text_encoder_state_dicts([random_models.randomise(random_models.clip_module(), torch.half)])
    for text in ("a red fox", "a cat", "a red fox", "a cat"):
        encode(run(W6A8Calibrate, name="mine", clip=clip)[1], text)
    recorded = statistics(folders, network="clip_l")
    # Both start with the same two tokens, which see only what comes before them.
    assert (recorded.runs, recorded.rows["text_model.encoder.layers.3.mlp.fc1"]) == (2, 2 * 77 - 2)


def test_a_cancelled_run_leaves_no_trace(folders):
    recording, _ = run(W6A8Calibrate, name="mine", model=stock_model())
    last = recording.model.diffusion_model.single_blocks[0]
    last.register_forward_pre_hook(lambda *_: comfy.model_management.interrupt_current_processing())
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(recording)
    assert not list(folders.glob("output/calibration/*"))
    assert not recording.model.diffusion_model.get_submodule(LAYER)._forward_pre_hooks


def test_calibrated_layers_and_those_with_too_little_data(folders):
    dense = stock_model()
    record(dense)
    result = W6A8QuantizeModel.execute(model=dense, calibration=" mine ")
    rows = {row["layer"]: row for row in inspect(model=result.args[0])[0]["layers"]}
    assert rows[LAYER]["calibrated"] and rows[LAYER]["error"] < 0.015
    modulation = rows["double_blocks.0.img_mod.lin"]
    assert modulation["calibrated"] and modulation["error"] < 0.015
    assert "9 of 13 calibrated" in result.ui["text"][0]
    save(small("flux"), source := folders / "diffusion_models" / "dense.safetensors")
    assert convert(source, "-o", folders / "a.safetensors", "--calibration", statistics(folders).path) == 0
    (from_graph,) = saved(folders, model=result.args[0])
    assert torch.equal(*(load_file(path)[f"{LAYER}.weight"] for path in (from_graph, folders / "a.safetensors")))


def test_a_quantized_model_records_for_the_original(folders, monkeypatch):
    """On a GPU, it is also fully offloaded."""
    dense = stock_model()
    record(dense, "dense")
    quantized = run(W6A8QuantizeModel, model=dense)
    monkeypatch.setattr(comfy.model_management, "vram_state", comfy.model_management.VRAMState.NO_VRAM)
    record(quantized)
    for layer in (LAYER, "single_blocks.0.linear2"):
        assert relative_error(*(statistics(folders, name).hessian(layer, CPU) for name in ("mine", "dense"))) < 0.1
    assert "9 of 13 calibrated" in W6A8QuantizeModel.execute(model=dense, calibration="mine").ui["text"][0]


def test_layers_that_comfyui_fuses_are_recorded(folders):
    state = random_models.randomise(random_models.wan_module(ffn_dim=640), torch.bfloat16)
    record(run(W6A8QuantizeModel, model=comfy.sd.load_diffusion_model_state_dict(state), portable=True))
    rows = statistics(folders).rows
    assert rows["blocks.0.ffn.2"] == rows["blocks.0.ffn.0"] > 0


def test_statistics_of_another_model_are_refused():
    record(stock_model())
    other = comfy.sd.load_diffusion_model_state_dict(
        random_models.randomise(random_models.flux_module(), torch.bfloat16, seed=1)
    )
    for model, why in ((other, "other weights"), (stock_model("wan"), "layers fit")):
        with pytest.raises(W6A8Error, match=f"mine.diffusion_model.safetensors.*another model.*{why}"):
            run(W6A8QuantizeModel, model=model, calibration="mine")
        with pytest.raises(W6A8Error, match="another model"):
            run(W6A8Calibrate, name="mine", model=model)
    with pytest.raises(W6A8Error, match=r"'mien'. Recordings there: mine \(diffusion_model\)"):
        run(W6A8QuantizeModel, model=other, calibration="mien")


@pytest.mark.parametrize("name", ["", "../up", "a\\b", "x" * 101])
def test_a_name_stays_a_name(name):
    with pytest.raises(W6A8Error, match="cannot be the start of a file name"):
        run(W6A8Calibrate, name=name, model=stock_model())


def test_more_data_makes_a_quantize_node_run_again_and_its_result_does_not_record():
    recording, _ = run(W6A8Calibrate, name="mine", model=stock_model())
    seen = []
    for number in range(2):
        sample(recording, **prompt(number))
        seen.append(W6A8QuantizeModel.fingerprint_inputs(calibration="mine"))
    sample(run(W6A8QuantizeModel, model=recording, calibration="mine"))
    assert seen[0] != seen[1] == W6A8QuantizeModel.fingerprint_inputs(calibration="mine")
    assert calibrate.fingerprint("", clip=False) == calibrate.fingerprint("mine", clip=True) == "[]"


@pytest.mark.slow
def test_text_encoder_with_calibration_and_a_budget(folders, t5):
    _, recording = run(W6A8Calibrate, name="mine", clip=t5)
    recording = recording.clone()  # as any node after it would
    for start in (0, 1):
        encode(recording, " ".join(map(str, range(start, 200, 2))))
    encode(t5)
    assert statistics(folders, network="t5base").runs == 2
    clip = run(W6A8QuantizeTextEncoder, clip=recording, calibration="mine", budget="190MB", keep=r"block\.[2-9]")
    assert 0.95 * 190e6 < saved(folders, clip=clip)[0].stat().st_size <= 190e6
    result = W6A8Compare.execute(clip_a=t5, clip_b=clip, text="a red fox\n\n a cat ").ui["w6a8"][0]
    assert [case["label"] for case in result["cases"]] == ["a red fox", "a cat"]
    assert result["cases"][1]["error"] == pytest.approx(
        relative_error(encode(clip, "a cat"), encode(t5, "a cat")), 1e-3
    )
    assert statistics(folders, network="t5base").runs == 2


@pytest.mark.parametrize("share", [0.53, 0.6, 0.7, 0.9])
def test_a_budgeted_model_is_saved_as_it_is_and_within_the_budget(folders, share):
    dense = stock_model()
    budget = int(share * sum(tensor.nbytes for tensor in small("flux").values()))
    model = run(W6A8QuantizeModel, model=dense, budget=f"{budget} bytes")
    (path,) = saved(folders, model=model)
    assert 0.95 * budget <= path.stat().st_size <= budget
    loaded = run(W6A8ModelLoader, unet_name=path.name)
    assert inspect(model=loaded)[0]["formats"] == inspect(model=model)[0]["formats"]
    assert relative_error(sample(loaded), sample(model)) < 0.005
    assert relative_error(sample(model), sample(dense)) < 0.1


def test_an_impossible_budget_names_one_that_works():
    with pytest.raises(W6A8Error, match="smallest possible size") as refusal:
        run(W6A8QuantizeModel, model=stock_model(), budget="1kB")
    enough = str(refusal.value).rpartition("at least ")[2].rstrip(".")
    assert "W4A8" in W6A8QuantizeModel.execute(model=stock_model(), budget=enough).ui["text"][0]


def test_inspect_tells_what_really_ran(folders):
    dense = stock_model()
    model = run(W6A8QuantizeModel, model=dense, keep="txt_mlp")
    assert inspect(model=model)[0]["backend"]["ran"] == {}
    sample(model)
    result, text = inspect(model=model, save_report="html")
    rows = {row["layer"]: row for row in result["layers"]}
    assert rows[LAYER]["calls"] == six_bit_layers(model)[f"diffusion_model.{LAYER}"].calls
    assert sum(result["backend"]["ran"].values()) == 2 * 11
    assert result["backend"]["slow"] == (not torch.cuda.is_available())
    assert rows[LAYER]["bytes"] == pytest.approx(768 * 256 * 13 / 16, rel=0.03)
    assert 0.015 < rows[LAYER]["error"] < 0.025
    assert rows["double_blocks.0.txt_mlp.0"]["reason"] == "matches the keep pattern"
    assert result["bytes_before"] == pytest.approx(inspect(model=dense)[0]["bytes"], rel=0.01)
    assert result["bytes"] < 0.7 * result["bytes_before"]
    assert "Calibration would" in result["recommendation"] and result["recommendation"] in text
    assert LAYER in (folders / "output" / result["report_file"]).read_text()


def test_inspect_a_dense_model_and_one_from_a_stock_loader(folders):
    result, text = inspect(model=stock_model(), rank_formats=True)
    assert [row["format"] for row in result["ranking"][:2]] == ["GGUF Q8_0", "INT8 convrot"] and "GGUF Q6_K" in text
    assert {row["backend"] for row in result["layers"]} == {"ComfyUI"}
    (path,) = saved(folders, model=stock_model())
    result, _ = inspect(model=comfy.sd.load_diffusion_model_state_dict(compat.relabel(load_file(path))))
    assert "Apply W6A8" in result["recommendation"]
    assert next(row for row in result["layers"] if row["layer"] == LAYER)["label"] == "W6A8 group 16"


def test_compare_orders_models_by_their_error():
    dense = stock_model()
    same = compare(dense, dense)
    assert same["error"] == 0 and same["cosine"] == pytest.approx(1)
    six = compare(dense, run(W6A8QuantizeModel, model=dense))
    four = compare(dense, run(W6A8QuantizeModel, model=dense, format="w4a8"))
    assert 0 < 1.5 * six["error"] < four["error"] < 0.2
    assert six["cosine"] == pytest.approx(1 - six["error"] ** 2 / 2, abs=1e-5)
    assert len(six["cases"]) == 3 and six["b"]["bytes"] < six["a"]["bytes"] and six["b"]["seconds"] > 0
    if has_free_vram(4):  # or ComfyUI offloads it
        assert six["b"]["peak_bytes"] > 0.9 * six["b"]["bytes"]


def test_compare_says_what_is_missing():
    model = stock_model()
    with pytest.raises(W6A8Error, match="needs a pair"):
        W6A8Compare.execute(model_a=model)
    with pytest.raises(W6A8Error, match="Connect a conditioning and a latent"):
        W6A8Compare.execute(model_a=model, model_b=model)
    with pytest.raises(W6A8Error, match="different kinds of latent"):
        compare(model, stock_model("wan"))
