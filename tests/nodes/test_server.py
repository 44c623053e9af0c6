"""The main job, through /prompt of a real ComfyUI server."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from live_server import serve
from support import convert, needs_host, save

from testbed.metrics import relative_error

needs_host()

from host_support import small

pytestmark = pytest.mark.slow
PROMPTS = [
    # One token of this prompt moves by 30% or more under any 6-bit rounding, comfy-kitchen's too.
    "A lighthouse on a rocky coast at dusk, with waves breaking below and gulls overhead.",
    "a red fox in deep snow",
    "a photo of a cat",
    "Warm analog synth pads with a slow drum beat, vinyl crackle and soft piano chords, 80 BPM",
    "Portrait of an old fisherman mending his nets in a harbour at sunrise, 85mm lens, film grain, muted colours",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("comfyui")) as running:
        encoders = running.base / "models" / "text_encoders"
        assert convert("google-t5/t5-base", "-o", encoders) == 0
        (encoders / "t5-base.safetensors").symlink_to(hf_hub_download("google-t5/t5-base", "model.safetensors"))
        yield running


def result(server, link, **nodes):
    path = server.base / "result.pt"
    path.unlink(missing_ok=True)
    server.run(**nodes, dump=("Dump", {"value": [link, 0], "path": str(path)}))
    return torch.load(path)


def test_real_t5_base_encodes_within_5_percent(server):
    files = {"W6A8TextEncoderLoader": "t5-base_w6a8.safetensors", "CLIPLoader": "t5-base.safetensors"}
    embeddings = []
    for loader, name in files.items():
        clip = (loader, {"clip_name": name, "type": "stable_audio"})
        texts = [("CLIPTextEncode", {"clip": ["clip", 0], "text": prompt}) for prompt in PROMPTS]
        embeddings.append([result(server, "text", clip=clip, text=text)[0][0] for text in texts])
    errors = list(map(relative_error, *embeddings))
    print("t5-base embedding errors:", *(f"{error:.4f}" for error in errors))
    assert errors[0] < 0.1
    assert all(0.01 < error < 0.05 for error in errors[1:])


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_quantize_in_the_graph_save_load_and_sample(server, kind):
    if kind == "flux":
        latent = ("EmptySD3LatentImage", {"width": 128, "height": 128, "batch_size": 1})
    else:
        latent = ("EmptyHunyuanLatentVideo", {"width": 64, "height": 64, "length": 5, "batch_size": 1})
    save(small(kind), server.base / "models" / "diffusion_models" / f"{kind}.safetensors")
    context = server.base / f"{kind}.pt"
    torch.save([[torch.randn(1, 8, 256 if kind == "flux" else 4096), {"pooled_output": torch.randn(1, 256)}]], context)
    links = {"model": ["model", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0]}
    settings = {"seed": 1, "steps": 2, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    graph = {"latent": latent, "text": ("Fetch", {"path": str(context)}), "sampler": ("KSampler", links | settings)}
    loader = ("UNETLoader", {"unet_name": f"{kind}.safetensors", "weight_dtype": "default"})
    dense = result(server, "sampler", **graph, model=loader)["samples"]
    quantized = result(
        server, "sampler", **graph, dense=loader, model=("W6A8QuantizeModel", {"model": ["dense", 0]}),
        save=("W6A8Save", {"model": ["model", 0], "filename_prefix": kind}),
    )["samples"]  # fmt: skip
    loaded = result(server, "sampler", **graph, model=("W6A8ModelLoader", {"unet_name": f"{kind}_00001_.safetensors"}))
    assert 0 < relative_error(quantized, dense) < 0.05
    assert torch.equal(loaded["samples"], quantized)
