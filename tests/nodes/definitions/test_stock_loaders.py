"""No file of ours runs as noise in a stock loader that does not look for quantized layers: that loader raises."""

import io
import re

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from support import convert, dynamic_vram_off, header_of, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.ldm.audio.vae_sa3
import comfy.sd
import comfy.text_encoders.jina_clip_2
import comfy.text_encoders.sa3
import folder_paths
from host_support import encode, run

from comfy_w6a8.nodes.definitions.loaders import W6A8TextEncoderLoader
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.definitions.vae_loader import W6A8VAELoader
from comfy_w6a8.ops.planning import plan
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import size_range
from comfy_w6a8.ops.sources import open_source
from testbed.random_models import clip_module, randomise, t5_module

REFUSED = r"size mismatch for .*, 1, 1, 1, 1, 1\]"
TWO_LAYERS = r"^(?!.*layers\.0\.self_attn\.[qv]_proj)"


def inside(wrapper):
    with dynamic_vram_off():
        return wrapper(device="meta", dtype=torch.half).transformer


def first_block(module, known_by="$^"):
    """Its first block, and what else ComfyUI knows it by. It loads the rest as missing."""
    wanted = re.compile(rf"(layers|block)\.0\.|{known_by}")
    state = module.state_dict()
    return {name: torch.randn(state[name].shape).half() for name in state if wanted.search(name)}


def tokenizer():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox"]), model_writer=(model := io.BytesIO()), model_type="char", minloglevel=2
    )
    return {"spiece_model": torch.frombuffer(bytearray(model.getvalue()), dtype=torch.uint8)}


def t5(config, known_by="$^"):
    state = first_block(t5_module(config), known_by)
    return {name: tensor for name, tensor in state.items() if re.search(rf"block\.0\.layer\.0|{known_by}", name)}


ENCODERS = {
    "CLIP-L": lambda: first_block(clip_module()),
    "T5-base": lambda: t5("t5_config_base.json"),
    "T5-XL": lambda: t5("t5_pile_config_xl.json", r"block\.23\..*wi_1"),
    "T5Gemma": lambda: first_block(inside(comfy.text_encoders.sa3.T5GemmaSDClipModel)) | tokenizer(),
    "Jina": lambda: first_block(inside(comfy.text_encoders.jina_clip_2.JinaClip2TextModel)) | tokenizer(),
}


def stock_clip(path):
    return comfy.sd.load_clip([str(path)])


@pytest.mark.parametrize("name", ENCODERS)
def test_an_int8_text_encoder_raises_in_the_stock_loader(folders, name):
    dense, result = save(ENCODERS[name](), folders / "dense.safetensors"), folders / "int8.safetensors"
    assert convert(dense, "-o", result, "--format", "int8") == 0
    with pytest.raises(RuntimeError, match=REFUSED):
        if name == "Jina":  # the stock loader opens it only beside a Gemma, and then does this
            comfy.text_encoders.jina_clip_2.JinaClip2TextModel(dtype=torch.half).load_sd(load_file(result))
        stock_clip(result)
    assert convert(dense, "--verify", result) == 0


def test_a_budget_that_mixes_formats_raises_too(folders):
    dense = save(ENCODERS["T5-base"](), folders / "dense.safetensors")
    least, most = size_range(open_source(dense), Options())
    for index, budget in enumerate(((2 * least + most) // 3, most - 10_000)):
        result = folders / f"{index}.safetensors"
        assert convert(dense, "-o", result, "--budget", f"{budget}B") == 0
        assert result.stat().st_size <= budget
        with pytest.raises(RuntimeError, match=REFUSED):
            stock_clip(result)


def test_a_file_whose_layers_are_all_narrower_has_no_guard(folders):
    dense = save(ENCODERS["T5-base"](), folders / "dense.safetensors")
    assert convert(dense, "-o", folders / "w6a8.safetensors") == 0
    assert max(tensor.dim() for tensor in load_file(folders / "w6a8.safetensors").values()) == 2


@pytest.mark.slow
def test_our_loader_opens_guarded_cached_and_earlier_files_and_save_guards_them(folders, monkeypatch):
    dense = save(randomise(clip_module(), torch.half), folders / "text_encoders" / "dense.safetensors")
    flags = ("--format", "int8", "--keep", TWO_LAYERS)
    assert convert(dense, "-o", dense.with_stem("guarded"), *flags) == 0
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(plan, "guarded_tensors", lambda *_: [])
        assert convert(dense, "-o", dense.with_stem("earlier"), *flags) == 0

    def load(name, **inputs):
        return run(W6A8TextEncoderLoader, clip_name=f"{name}.safetensors", type="stable_diffusion", **inputs)

    wanted = encode(load("guarded"))
    assert 0 < relative_error(wanted, encode(stock_clip(dense))) < 0.02
    assert torch.equal(encode(load("dense", format="int8", keep=TWO_LAYERS, cache="1GB")), wanted)

    earlier = load("earlier")
    assert torch.equal(encode(earlier), wanted)
    saved = folders / "output" / W6A8Save.execute(clip=earlier).ui["text"][0]
    with pytest.raises(RuntimeError, match=REFUSED):
        stock_clip(saved)
    assert torch.equal(encode(load(saved.stem)), wanted)


@pytest.mark.slow
def test_an_int8_vae_raises_in_the_stock_loader_and_decodes_in_ours(folders, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "vae", ([str(folders / "vae")], {".safetensors"}))
    config = {"channels": 128, "transformer_depths": 6, "sinusoidal_blocks": 0, "sliding_window": None}
    config |= {"decoder_conv_mapping": True, "chunk_size": 32, "chunk_midpoint_shift": True}
    with dynamic_vram_off():
        model = comfy.ldm.audio.vae_sa3.SA3AudioVAE(**config)
    weights = torch.nn.ParameterList(tensor for tensor in model.parameters() if tensor.numel())
    weights.load_state_dict(randomise(weights, torch.float32))
    for buffer in model.buffers():
        buffer.fill_(0.1)
    state = {name: tensor.half() for name, tensor in model.state_dict().items()}
    result = folders / "vae" / "int8.safetensors"
    flags = ("--format", "int8", "--keep", r"^encoder|transformers\.[1-5]")
    assert convert(save(state, folders / "dense.safetensors"), "-o", result, *flags) == 0
    with pytest.raises(RuntimeError, match=REFUSED):
        comfy.sd.VAE(sd=load_file(result), metadata=header_of(result))

    def decoded(vae):
        torch.manual_seed(0)  # it adds noise
        return vae.decode(torch.ones(1, 256, 2))

    ours = run(W6A8VAELoader, vae_name=result.name)
    assert 0 < relative_error(decoded(ours), decoded(comfy.sd.VAE(sd=state))) < 0.05
