import json

import pytest
import torch
from support import needs_host, save

needs_host()

import comfy.sd
from comfy_execution.caching import to_hashable
from host_support import denoise, flux_lora, run, sample, stock_model

from comfy_w6a8.nodes.definitions.inspection import W6A8Inspect
from comfy_w6a8.nodes.definitions.lora_loader import W6A8LoraLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.inspection import loras
from comfy_w6a8.nodes.loading import fit
from testbed import random_encoders

pytestmark = pytest.mark.usefixtures("folders")


@pytest.fixture
def model(folders):
    return run(W6A8QuantizeModel, model=stock_model())


def inspect(model, **inputs):
    return W6A8Inspect.execute(model=model, **inputs).ui["w6a8"][0]


def test_comfyuis_cache_never_takes_it_for_unchanged():
    assert to_hashable([W6A8Inspect.fingerprint_inputs()]) != to_hashable([W6A8Inspect.fingerprint_inputs()])


def test_it_counts_the_layers_that_quantizing_counted():
    dense = random_encoders.t5_xxl(**random_encoders.SMALL_T5).load()
    quantized = W6A8QuantizeTextEncoder.execute(clip=dense, auto_calibrate="never")
    inspected = W6A8Inspect.execute(clip=quantized.args[0]).ui["w6a8"][0]
    assert "15 of 16 layers" in quantized.ui["text"][0] and "15 of 16 layers" in inspected["summary"]
    (left,) = (row for row in inspected["layers"] if not row["quantized"])
    assert left["layer"].endswith("relative_attention_bias") and left["reason"]


def test_time_follows_the_size_that_each_layer_ran_at(model, folders):
    assert not any(row["seconds"] for row in inspect(model)["layers"])
    sample(model)  # only a sampler's attention is seen
    denoise(model, x=torch.randn(1, 16, 96, 96).to(model.load_device))
    result = inspect(model, save_report="html")
    rows = {row["layer"].removeprefix("double_blocks.0."): row for row in result["layers"]}
    assert all(bool(row["seconds"]) == row["quantized"] for row in rows.values())
    if model.load_device.type == "cpu":  # on a card, layers this small take only their launch
        assert rows["img_mlp.0"]["seconds"] > 5 * rows["txt_mlp.0"]["seconds"]  # 2304 tokens and 8
    assert inspect(model)["backend"]["ran"] == result["backend"]["ran"]
    page = (folders / "output" / result["report_file"]).read_text()
    assert "Where the time goes" in page and ">attention<" in page


def test_it_says_why_a_block_is_not_fused_and_what_attention_ran(model):
    assert inspect(model)["fusion"]["text"] == ""
    sample(model)
    result = W6A8Inspect.execute(model=model)
    assert "4 block calls ran fused." in result[0] and "Attention ran on" in result[0]
    with model.model.diffusion_model.double_blocks[0].img_mlp.register_forward_hook(lambda *_: None):
        sample(model)
    assert (
        "2 block calls ran fused by tracing, because another node has hooked or changed img_mlp."
        in inspect(model)["fusion"]["text"]
    )


def test_it_says_when_fusing_is_switched_off(monkeypatch):
    monkeypatch.setenv("COMFY_W6A8_DISABLE_PATCHES", "fused_blocks")
    assert (
        "COMFY_W6A8_DISABLE_PATCHES names it" in inspect(run(W6A8QuantizeModel, model=stock_model()))["fusion"]["text"]
    )


def test_loras_by_name_strength_and_how_they_run(model, folders):
    save(flux_lora(), folders / "loras" / "style.safetensors")
    save(flux_lora(seed=2), folders / "loras" / "face.safetensors")
    stock, _ = comfy.sd.load_lora_for_models(model, None, flux_lora(seed=1), 0.5, 0)
    both, _ = run(W6A8LoraLoader, model=stock, lora_name="style.safetensors", strength_model=0.8)
    assert [lora["text"] for lora in inspect(both)["loras"]] == [
        "LoRA or patch 1 at strength 0.5: 13 layers beside the quantized weights.",
        "style.safetensors at strength 0.8: 13 layers beside the quantized weights.",
    ]
    assert not inspect(model)["loras"]

    prompt = {
        "1": {"class_type": "LoraLoader", "inputs": {"lora_name": "style.safetensors"}},
        "2": {"class_type": "W6A8QuantizeModel", "inputs": {"model": ["1", 0]}},
        "3": {"class_type": "LoraLoader", "inputs": {"model": ["2", 0], "lora_name": "face.safetensors"}},
        "4": {"class_type": "W6A8Inspect", "inputs": {"model": ["3", 0]}},
    }
    (lora,) = loras.describe(stock, loras.files_on_the_way(prompt, "4", "model"))
    assert lora.name == "face.safetensors" and not lora.noisy


def test_a_lora_that_must_be_merged_is_marked(model):
    key = "diffusion_model.double_blocks.0.img_attn.proj.weight"
    patched = model.clone()
    patched.add_patches({key: ("set", (torch.zeros(256, 256),)), "diffusion_model.img_in.bias": (torch.ones(256),)})
    (lora,) = inspect(patched)["loras"]
    assert lora["noisy"] and "1 layer merged and quantized again, because of" in lora["text"]
    assert lora["layers"]["merged into unquantized weights"] == 1


def test_the_advice_is_for_the_size_that_was_sampled(monkeypatch, folders):
    monkeypatch.setattr(fit, "card_memory", lambda device: 12 << 30)
    wan = stock_model("wan")
    assert "a 832x480 video of 81 frames" in inspect(wan)["recommendation"]
    result = inspect(wan, after={"samples": torch.zeros(1, 16, 3, 90, 160)}, save_report="json")
    assert "a 1280x720 video of 9 frames" in result["recommendation"]
    assert json.loads((folders / "output" / result["report_file"]).read_text())["files"][0]["source"] == "MODEL"


def test_ranking_a_quantized_model_gives_the_reason(model):
    assert "this one is quantized already" in run(W6A8Inspect, model=model, rank_formats=True)


def test_the_report_keeps_its_keys(model):
    result = json.loads(json.dumps(inspect(comfy.sd.load_lora_for_models(model, None, flux_lora(), 1, 0)[0])))
    parts = {name: part[0] if part and isinstance(part, list) else part for name, part in result.items()}
    assert " ".join(sorted(result)) == (
        "attention backend bytes bytes_before card checks families formats fusion kind layers loras mean_error "
        "mean_output_error name notes recommendation record report_file source status summary"
    )
    assert {name: " ".join(sorted(part)) for name, part in parts.items() if isinstance(part, dict)} == {
        "attention": "advice choice ms ran rejected seconds text",
        "backend": "cause ran slow text",
        "card": "backends declined memory name native",
        "checks": "detail name passed",
        "formats": "bytes format layers",
        "fusion": "fused text unfused",
        "layers": "backend bytes bytes_before calibrated calls error format group_size label layer quantized reason "
        "rotation seconds shape",
        "loras": "layers name noisy strength text",
        "record": "calibration calibration_sha256 checksums device merged_patches oldest_comfyui options pack source "
        "source_bytes source_precision source_sha256",
    }


def test_it_tells_what_was_planned_and_the_warnings_of_that():
    result = inspect(run(W6A8QuantizeModel, model=stock_model(), keep="img_mlp.0", include="zzz"))
    rows = {row["layer"].removeprefix("double_blocks.0."): row for row in result["layers"]}
    assert rows["img_mlp.0"]["reason"] == "matches the keep pattern"
    assert (rows["txt_mlp.0"]["reason"], rows["txt_mlp.0"]["bytes_before"]) == ("Linear in a block", 2 * 256 * 1024)
    assert ["zzz" in note for note in result["notes"]] == [True]
