"""Compare's references, verdict, pictures and saved report, in a real ComfyUI. The models have random weights."""

import json

import pytest
import torch
from support import needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.sd
import folder_paths
from comfy.ldm.wan.vae import WanVAE
from comfy.nested_tensor import NestedTensor
from comfy.taesd.taesd import TAESD
from host_support import run, sample, small, stock_model
from PIL import Image

from comfy_w6a8.nodes.compare import measure, mismatches, references
from comfy_w6a8.nodes.definitions.compare import W6A8Compare
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.host import workflow
from comfy_w6a8.ops import W6A8Error
from testbed.random_models import flux_module, randomise

pytestmark = pytest.mark.usefixtures("folders")


def compare(a, b, **inputs):
    generator = torch.Generator().manual_seed(9)
    text = [[torch.randn(1, 8, 256, generator=generator), {"pooled_output": torch.randn(1, 256, generator=generator)}]]
    inputs = {"conditioning": text, "latent": {"samples": torch.zeros(1, 16, 8, 8)}} | inputs
    output = W6A8Compare.execute(model_a=a, model_b=b, steps=2, **inputs)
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


def wan_vae():
    return comfy.sd.VAE(randomise(WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True]), torch.float32))


def sound_vae():
    vae = tiny_vae()
    vae.output_channels = 2
    return vae


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny_vae(4), "4 channels, and these models make 16"),
        (wan_vae, "it takes latents with frames"),
        (sound_vae, "makes no pictures"),
        (lambda: comfy.sd.VAE({"other.weight": torch.zeros(1)}), "no VAE that ComfyUI knows"),
    ],
)
def test_the_vae_of_another_model_is_refused_before_a_model_runs(make, words, monkeypatch):
    monkeypatch.delattr(measure, "compare")
    with pytest.raises(W6A8Error, match=f"{words}.*Connect the VAE that"):
        compare(stock_model(), stock_model(), vae=make())


def test_a_vae_that_fails_only_as_it_decodes_gets_the_same_remedy():
    vae = tiny_vae(4)
    vae.latent_channels = 16
    with pytest.raises(W6A8Error, match=r"the VAE cannot decode .*channels.*Connect the VAE that"):
        compare(stock_model(), stock_model(), vae=vae, references=False)


def test_a_picture_vae_on_a_video_model_is_doubted(warnings_said):
    mismatches.check_vae(tiny_vae(), torch.zeros(1, 16, 2, 8, 8))
    assert "the pictures may be noise" in warnings_said()[0]


def test_a_video_with_sound_takes_the_vae_of_its_video():
    """As MiniMax-H3's, whose latent format names the channels of the sound."""
    latent = NestedTensor([torch.zeros(1, 16, 2, 8, 8), torch.zeros(1, 32, 2, 10)])
    mismatches.check_vae(wan_vae(), latent)
    with pytest.raises(W6A8Error, match="32 channels, and these models make 16"):
        mismatches.check_vae(tiny_vae(32), latent)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"conditioning": [[torch.ones(1, 8, 768), {}]]}, "A cannot run on this conditioning.*Connect the prompt"),
        ({"conditioning": []}, "nothing to run on"),
        ({"latent": {"samples": torch.ones(1, 4, 8, 8)}}, "the latent is for another model. Connect the empty"),
        ({"latent": {"samples": torch.zeros(1, 16, 3, 8, 8)}}, "A cannot run on this conditioning and latent"),
    ],
)
def test_a_prompt_or_latent_for_another_model_gets_a_remedy(inputs, words):
    with pytest.raises(W6A8Error, match=words):
        compare(stock_model(), stock_model(), references=False, **inputs)


def test_a_second_model_of_another_kind_is_named():
    with pytest.raises(W6A8Error, match="different kinds of latent"):
        compare(stock_model(), stock_model("wan"))
    wider = comfy.sd.load_diffusion_model_state_dict(randomise(flux_module(context_in_dim=512), torch.bfloat16))
    with pytest.raises(W6A8Error, match=r"and B does not .*Compare two versions of the same model"):
        compare(stock_model(), wider, references=False)


def test_running_out_of_memory_is_left_to_comfyui():
    with pytest.raises(torch.OutOfMemoryError), mismatches.explained("it cannot run", "Connect another"):
        raise torch.OutOfMemoryError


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
