"""Compare's references, verdict, pictures and saved report, in a real ComfyUI. The models have random weights."""

import json

import pytest
import torch
from support import needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.sd
import folder_paths
from comfy.taesd.taesd import TAESD
from host_support import run, sample, small, stock_model
from PIL import Image

from comfy_w6a8.nodes.compare import references
from comfy_w6a8.nodes.definitions.compare import W6A8Compare
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.host import workflow
from comfy_w6a8.ops import W6A8Error
from testbed.random_models import randomise

pytestmark = pytest.mark.usefixtures("folders")


def compare(a, b, **inputs):
    generator = torch.Generator().manual_seed(9)
    text = [[torch.randn(1, 8, 256, generator=generator), {"pooled_output": torch.randn(1, 256, generator=generator)}]]
    latent = {"samples": torch.zeros(1, 16, 8, 8)}
    output = W6A8Compare.execute(model_a=a, model_b=b, conditioning=text, latent=latent, steps=2, **inputs)
    return json.loads(json.dumps(output.ui["w6a8"][0], allow_nan=False))


def with_blocks(change):
    state = {name: change(w) if "_blocks." in name and w.dim() == 2 else w for name, w in small("flux").items()}
    return comfy.sd.load_diffusion_model_state_dict(state)


def tiny_vae(channels=16):
    return comfy.sd.VAE(randomise(TAESD(latent_channels=channels), torch.float32))


def test_a_model_cast_to_fp8_is_about_the_same_as_fp8():
    def cast(weight):
        return (weight * 256).to(torch.float8_e4m3fn).to(weight.dtype) / 256

    result = compare(stock_model(), with_blocks(cast))
    int8, fp8, int4 = (row["error"] for row in result["references"])
    assert result["verdict"] == "B is about the same as FP8" and not result["broken"]
    assert 2 * int8 < fp8 < int4 / 2


def test_the_references_leave_the_original_as_it_was():
    model = stock_model()
    before = sample(model)
    assert "13 layers" in compare(model, model)["references_note"]
    assert torch.equal(sample(model), before)


@pytest.mark.parametrize(("name", "error"), [("INT8", 0.0078), ("FP8", 0.0265), ("INT4", 0.091)])
def test_each_reference_loses_what_its_format_loses_on_gaussian_weights(name, error):
    weight = torch.randn(256, 1024)
    assert relative_error(references.FORMATS[name](weight), weight) == pytest.approx(error, rel=0.08)


@pytest.mark.parametrize(
    ("change", "words"), [(torch.randn_like, "B is broken"), (lambda weight: weight * torch.nan, "NaN")]
)
def test_a_wrecked_model_is_called_so(change, words):
    result = compare(stock_model(), with_blocks(change), references=False, save_report="html")
    assert result["broken"] and words in result["verdict"] and not result["references"]


def test_a_quantized_original_gets_the_reason_instead_of_references():
    dense = stock_model()
    result = compare(run(W6A8QuantizeModel, model=dense), dense)
    assert not result["references"] and "connect the 16-bit original" in result["references_note"]


def test_each_side_gets_its_own_picture_and_the_reports_hold_them(folders, monkeypatch):
    monkeypatch.setattr(folder_paths, "temp_directory", str(folders / "temp"))
    dense, vae = stock_model(), tiny_vae()

    def pictures(result):
        return [Image.open(folders / "temp" / result["pictures"][side]) for side in "ab"]

    same = compare(dense, dense, vae=vae, references=False, save_report="json")
    a, b = pictures(same)
    assert a.size == (64, 64) and a.tobytes() == b.tobytes()
    assert json.loads((folders / "output" / same["report_file"]).read_bytes())["comparisons"][0]["error"] == 0

    other = compare(dense, with_blocks(lambda weight: weight * 1.5), vae=vae, references=False, save_report="html")
    assert [picture.tobytes() == a.tobytes() for picture in pictures(other)] == [True, False]
    page = (folders / "output" / other["report_file"]).read_text(encoding="utf-8")
    assert page.count('src="data:image/png;base64,') == 2 and other["verdict"] in page


def test_the_vae_of_another_model_is_refused():
    with pytest.raises(W6A8Error, match="4 channels, and these models make 16"):
        compare(stock_model(), stock_model(), vae=tiny_vae(4))


def test_a_model_is_named_by_the_nodes_that_made_it():
    prompt = {
        "1": {"class_type": "UnetLoaderGGUF", "inputs": {"unet_name": "flux/dev.GGUF"}},
        "2": {"class_type": "CLIPLoader", "inputs": {"clip_name": "t5.safetensors", "type": "flux"}},
        "3": {"class_type": "LoraLoader", "inputs": {"clip": ["2", 0], "model": ["1", 0], "lora_name": "ink.sft"}},
        "4": {"class_type": "W6A8Compare", "inputs": {"model_a": ["3", 0], "clip_a": ["3", 1]}},
    }
    assert workflow.lineage(prompt, "4", "model_a") == "UnetLoaderGGUF: flux/dev.GGUF → LoraLoader: ink.sft"
    assert workflow.lineage(prompt, "4", "clip_a") == "CLIPLoader: t5.safetensors → LoraLoader: ink.sft"


def test_the_report_keeps_its_keys():
    result = compare(stock_model(), stock_model())
    assert [" ".join(sorted(part)) for part in (result, result["a"], result["cases"][0], result["references"][0])] == [
        "a b broken cases cosine device error kind references references_note report_file source summary verdict",
        "bytes name peak_bytes seconds",
        "cosine error label",
        "error format",
    ]
