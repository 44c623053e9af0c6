"""A saved checkpoint serves every loader that its source served."""

import io
import json
from functools import cache

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from source_support import under
from support import convert, header_of, needs_host, save, zero_some_weights

needs_host()

import comfy.sd
import comfy.supported_models
import comfy.text_encoders.llama as llama
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.taesd.taesd import TAESD
from comfy_extras.nodes_lt_audio import LTXVAudioVAELoader
from host_support import run

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.ops import W6A8Error
from testbed.families import FAMILIES
from testbed.random_models import on_meta, randomise

pytestmark = pytest.mark.usefixtures("folders")
LTX = {
    "transformer": FAMILIES["ltx_av"].sizes["small"].config,
    "vae": {
        "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "encoder_base_channels": 8,
        "decoder_base_channels": 8, "blocks": [*[["compress_all", 1]] * 3, ["res_x", 1]],
    },
    "audio_vae": {
        "model": {"params": {"ddconfig": {
            "double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2,
            "ch": 32, "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "norm_type": "pixel",
            "causality_axis": "height", "mid_block_add_attention": False,
        }}},
    },
    "vocoder": {"upsample_initial_channel": 64},
}  # fmt: skip
GEMMA = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
VISION = ("vision_model.", "multi_modal_projector.")  # which ComfyUI builds, though this Gemma has none
PROJECTION = "text_embedding_projection.aggregate_embed.weight"


@cache
def _ltx():
    audio = AudioVAE({"config": LTX})
    modules = {"vae": VideoVAE(config=LTX["vae"]), "audio_vae": audio.autoencoder, "vocoder": audio.vocoder}
    state = under("model.diffusion_model", FAMILIES["ltx_av"].state())
    for prefix, module in modules.items():
        state |= under(prefix, randomise(module, torch.bfloat16))
    return state | {PROJECTION: torch.randn(96, 64 * 49).bfloat16()}


@pytest.fixture
def ltx(folders):
    return save(_ltx(), folders / "checkpoints" / "ltx.safetensors", {"config": json.dumps(LTX)})


def stock(path):
    model, _, vae, _ = comfy.sd.load_checkpoint_guess_config(str(path), output_clip=False)
    return model, vae


def saved(folders, **inputs):
    return [folders / "output" / name for name in run(W6A8Save, **inputs)["text"]]


def beside_the_model(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith("model.")}


@pytest.mark.parametrize("route", ["our loader", "stock loader", "quantize", "apply", "saved twice"])
def test_ltx_2_keeps_its_audio_vae_vocoder_and_projection(folders, ltx, route):
    model, vae = stock(ltx)
    if route in ("our loader", "saved twice"):
        model, _, vae = run(W6A8CheckpointLoader, ckpt_name=ltx.name, format="int8")
    if route == "saved twice":
        model, _, vae = run(W6A8CheckpointLoader, ckpt_name=saved(folders, model=model, vae=vae)[0].name)
    if route == "quantize":
        model = run(W6A8QuantizeModel, model=model, format="int8")
    if route == "apply":
        alone = save(FAMILIES["ltx_av"].state(), folders / "a.safetensors", FAMILIES["ltx_av"].metadata())
        assert convert(alone, "-o", folders / "diffusion_models" / "b.safetensors", "--format", "int8") == 0
        model, _ = run(W6A8Apply, model=model, file="diffusion_models/b.safetensors")

    (path,) = saved(folders, model=model, vae=vae)
    torch.testing.assert_close(beside_the_model(load_file(path)), beside_the_model(_ltx()), rtol=0, atol=0)
    assert json.loads(header_of(path)["config"]) == LTX and convert("--verify", path) == 0
    ours, theirs = (run(LTXVAudioVAELoader, ckpt_name=file.name).get_sd() for file in (path, ltx))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_vae_from_another_file_brings_its_config(folders, ltx):
    save(FAMILIES["ltx_av"].state(), folders / "diffusion_models" / "a.safetensors", FAMILIES["ltx_av"].metadata())
    _, vae = stock(ltx)
    (path,) = saved(folders, model=run(W6A8ModelLoader, unet_name="a.safetensors", format="int8"), vae=vae)
    assert {name.partition(".")[0] for name in load_file(path)} == {"model", "vae"}
    torch.testing.assert_close(stock(path)[1].get_sd(), vae.get_sd(), rtol=0, atol=0)


def test_a_source_that_has_gone_is_named(folders, ltx):
    model, _, vae = run(W6A8CheckpointLoader, ckpt_name=ltx.name, format="int8")
    ltx.unlink()
    (said,) = run(W6A8Save, model=model, vae=vae)["warnings"]
    assert said.startswith("If ltx.safetensors had parts for other loaders")


def test_no_part_is_copied_from_a_damaged_file(folders, ltx):
    ours = ltx.with_stem("ours")
    assert convert(ltx, "-o", ours, "--format", "int8") == 0
    model, vae = stock(zero_some_weights(ours))
    with pytest.raises(W6A8Error, match=r"ours\.safetensors: it is damaged"):
        saved(folders, model=model, vae=vae)
    assert not list(folders.glob("output/checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("in_gemmas_file", [False, True])
def test_ltx_2s_text_encoder_gets_the_file_that_its_loader_reads(folders, ltx, in_gemmas_file):
    network = llama.Llama2_(llama.Gemma3_12B_Config(**GEMMA), device="meta", ops=on_meta()["operations"])
    state = under("model", randomise(network, torch.bfloat16))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox"]), model_writer=(vocabulary := io.BytesIO()), model_type="char",
        minloglevel=2,
    )  # fmt: skip
    state["spiece_model"] = torch.frombuffer(bytearray(vocabulary.getvalue()), dtype=torch.uint8)
    state |= {PROJECTION: _ltx()[PROJECTION]} if in_gemmas_file else {}  # as Gemma 4's has

    def load(gemma, checkpoint):
        narrow = {"gemma3_12b_model_config": GEMMA, "model_name": "gemma3_12b"}
        paths = [str(gemma), str(checkpoint)]
        return comfy.sd.load_clip(paths, clip_type=comfy.sd.CLIPType.LTXV, model_options=narrow)

    clip = load(save(state, folders / "text_encoders" / "gemma.safetensors"), ltx)
    whole = run(W6A8QuantizeTextEncoder, clip=clip, budget="1GB", auto_calibrate="never")
    model, _, vae = run(W6A8CheckpointLoader, ckpt_name=ltx.name, format="int8")
    checkpoint, gemma = saved(folders, model=model, clip=whole, vae=vae)
    assert beside_the_model(load_file(checkpoint)).keys() == beside_the_model(_ltx()).keys()
    assert load_file(gemma).keys() == state.keys()
    ours, theirs = (
        {name: tensor for name, tensor in loaded.get_sd().items() if not any(part in name for part in VISION)}
        for loaded in (load(gemma, checkpoint), clip)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "parts", "text_encoder"),
    [
        ("SD21UnclipL", ["embedder.model.visual.proj", "noise_augmentor.data_mean"], "cond_stage_model.model.a"),
        ("Stable_Zero123", ["cond_stage_model.model.visual.proj", "cc_projection.weight", "cc_projection.bias"],
         "cond_stage_model.model.a"),
    ],
)  # fmt: skip
def test_clip_vision_stays_and_what_no_loader_reads_does_not(folders, monkeypatch, family, parts, text_encoder):
    """ComfyUI is told to know the family at a small size."""
    described, sdxl = getattr(comfy.supported_models, family), FAMILIES["sdxl"]
    monkeypatch.setattr(described, "unet_config", {"model_channels": 64})
    unet = UNetModel(**sdxl.config | sdxl.sizes["small"].config, **on_meta())
    kept = under("first_stage_model", randomise(TAESD(latent_channels=4), torch.half))
    kept |= {name: torch.randn(64) if name.endswith("bias") else torch.randn(64, 64) for name in parts}
    left_out = {name: torch.randn(4) for name in ("model_ema.decay", text_encoder)}
    state = under("model.diffusion_model", randomise(unet, torch.half)) | kept | left_out
    model, vae = stock(save(state, folders / "checkpoints" / "a.safetensors"))

    (path,) = saved(folders, model=run(W6A8QuantizeModel, model=model, format="int8"), vae=vae)
    found = beside_the_model(load_file(path))
    assert found.keys() == kept.keys() and all(torch.equal(found[name], kept[name]) for name in parts)
    assert type(stock(path)[0].model.model_config) is described
