"""Transformer VAEs in a real ComfyUI. Their weights are random."""

import pytest
import torch
from support import DEVICE, convert, dynamic_vram_off, needs_host, save, toy_model

from testbed.metrics import relative_error

needs_host()

import comfy.ldm.audio.vae_sa3
import comfy.ldm.minimax.vae
import comfy.ldm.wan.vae
import comfy.sd
import comfy.taesd.taesd
import folder_paths
from host_support import run

from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.definitions.vae_loader import W6A8VAELoader
from comfy_w6a8.nodes.layers.linear import W6A8Linear
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import Entry, OwnFormat
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source, checks
from testbed.random_models import randomise


@pytest.fixture
def vaes(folders, monkeypatch):
    places = [str(folders / "vae"), str(folders / "output" / "vae")]
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "vae", (places, folder_paths.supported_pt_extensions))
    return folders / "vae"


def minimax():
    with torch.device("meta"), dynamic_vram_off():
        return comfy.ldm.minimax.vae.MiniMaxH3VideoVAE().half()


def test_minimax_is_planned_with_its_convolutions_dense():
    source = Source("vae", {name: Entry.of(tensor) for name, tensor in minimax().state_dict().items()})
    checks.refuse_other_kinds(source)
    plan = make_plan(source, Options())
    assert plan.families == ["MiniMax-H3 VAE"] and not plan.needs_pack
    assert len(plan.conversions()) == 36 * 4 and all(".transformer_blocks." in name for name in plan.conversions())
    assert plan.file_size(source) == pytest.approx(2.35e9, rel=0.01)


@pytest.mark.slow
def test_minimax_converts_and_loads(vaes, folders):
    """The file holds only its first block, and what it is known by. The whole has 2.4 billion weights."""
    model, name, known_by = minimax(), "decoder.transformer_blocks.0", "encoder.down.5.block.0.conv1.weight"
    block = model.get_submodule(name)
    block.load_state_dict(randomise(block, torch.float16), assign=True)
    state = block.state_dict(prefix=f"{name}.") | {known_by: torch.zeros(model.get_parameter(known_by).shape).half()}
    assert convert(save(state, folders / "dense.safetensors"), "-o", vaes / "small.safetensors") == 0

    vae = run(W6A8VAELoader, vae_name="small.safetensors")
    packed, x = vae.first_stage_model.get_submodule(name).ff.to(DEVICE), torch.randn(1, 5, 2048)
    assert isinstance(packed.w1, W6A8Linear) and isinstance(packed.w2, W6A8Linear)
    assert relative_error(packed(x.to(DEVICE)).cpu(), block.ff.float()(x)) < 0.05


def stable_audio_3():
    config = {"channels": 128, "transformer_depths": 6, "sinusoidal_blocks": 0, "sliding_window": None}
    config |= {"decoder_conv_mapping": True, "chunk_size": 32, "chunk_midpoint_shift": True}
    with dynamic_vram_off():
        return comfy.ldm.audio.vae_sa3.SA3AudioVAE(**config)


@pytest.mark.slow
def test_a_vae_that_comfyui_cannot_load_quantized_decodes_saves_and_loads_again(vaes, folders):
    model = stable_audio_3()
    weights = torch.nn.ParameterList(tensor for tensor in model.parameters() if tensor.numel())
    weights.load_state_dict(randomise(weights, torch.float32))
    for buffer in model.buffers():
        buffer.fill_(0.1)
    state = {name: tensor.half() for name, tensor in model.state_dict().items()}
    save(state, vaes / "audio.safetensors")
    dense, latent = comfy.sd.VAE(sd=state), torch.randn(1, 256, 2)
    vae = run(W6A8VAELoader, vae_name="audio.safetensors", keep=r"^encoder|transformers\.[2-5]")

    def decoded(vae):
        torch.manual_seed(0)  # it adds noise
        return vae.decode(latent)

    assert 0 < relative_error(decoded(vae), decoded(dense)) < 0.1
    assert vae.model_size() < dense.model_size()
    result = W6A8Save.execute(vae=vae).ui
    assert result["text"] == ["vae/w6a8_00001_.safetensors"]
    assert "with Load VAE (W6A8). The stock loader does not open it" in result["advice"][0]
    assert torch.equal(decoded(run(W6A8VAELoader, vae_name="w6a8_00001_.safetensors")), decoded(vae))


def small_taesd():
    with dynamic_vram_off():
        return randomise(comfy.taesd.taesd.TAESD(), torch.float32)


def small_wan_vae():
    sizes = {"dim": 8, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
    with dynamic_vram_off():
        return randomise(comfy.ldm.wan.vae.WanVAE(**sizes), torch.float32)


@pytest.mark.parametrize(
    ("build", "latent", "name"),
    [
        (small_taesd, (1, 4, 4, 4), "a.safetensors"),
        (small_wan_vae, (1, 16, 1, 4, 4), "a.safetensors"),
        (small_wan_vae, (1, 16, 1, 4, 4), "a.pth"),
    ],
)
def test_an_ordinary_vae_loads_as_it_is_and_says_so(vaes, build, latent, name):
    state, latent = build(), torch.randn(latent)
    save(state, vaes / "a.safetensors")
    torch.save(state, vaes / "a.pth")
    result = W6A8VAELoader.execute(vae_name=name)
    assert result.ui["text"][0].startswith("Loaded as it is")
    wanted = comfy.sd.VAE(sd=state).decode(latent)
    assert wanted.std() > 0 and torch.equal(result[0].decode(latent), wanted)


def test_what_comfyui_does_not_take_for_a_vae_is_refused_before_any_work(vaes, monkeypatch):
    monkeypatch.delattr(OwnFormat, "encode")
    for state in (toy_model(), {"decoder.novel.weight": torch.ones(8, 4, 3, 3)}):
        save(state, vaes / "model.safetensors")
        with pytest.raises(W6A8Error, match=r"model\.safetensors.*does not recognise this VAE"):
            run(W6A8VAELoader, vae_name="model.safetensors")
