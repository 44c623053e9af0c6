"""Each kind of source, converted, runs in a real ComfyUI. The models are its own classes with random weights."""

import pytest
import torch
from source_support import comfy_layer, converted, sharded, under, write_gguf, write_q8_cr
from support import needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.model_detection
import comfy.sd
from host_support import encode, ran_int8, run, sample, small, stock_model

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader, W6A8TextEncoderLoader
from testbed.random_models import randomise


def as_fp8(folder, state):
    state = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in state.items()}
    save(state, folder / "a.safetensors")
    return "a.safetensors", {name: tensor.float() for name, tensor in state.items()}


def as_scaled_fp8(folder, state):
    stored, decoded = state | {"scaled_fp8": torch.zeros(2)}, dict(state)
    for name in [name for name, tensor in state.items() if tensor.dim() == 2]:
        parts, decoded[name] = comfy_layer("e4m3", state[name])
        stored |= {name: parts["weight"], name.replace(".weight", ".scale_weight"): parts["weight_scale"]}
    save(stored, folder / "a.safetensors")
    return "a.safetensors", decoded


def as_gguf(folder, state):
    return "a.GGUF", write_gguf(folder / "a.GGUF", state)


def as_shards(folder, state):
    sharded(folder / "a", state)
    return "a/model.safetensors.index.json", state


def as_pickle(folder, state):
    torch.save({"state_dict": under("model.diffusion_model", state)}, folder / "a.ckpt")
    return "a.ckpt", state


def as_diffusers(folder, state):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 256, "pooled_projection_dim": 256}
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    state = randomise(model, torch.bfloat16)
    save(state, folder / "a.safetensors")
    return "a.safetensors", comfy.model_detection.convert_diffusers_mmdit(state)


def offered(node):
    return node.define_schema().inputs[0].options


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        *((write, "flux") for write in (as_fp8, as_scaled_fp8, as_gguf, as_shards, as_pickle)),
        (as_gguf, "wan"),
        pytest.param(as_diffusers, "flux", marks=pytest.mark.slow),
    ],
)
def test_a_diffusion_model_loads_directly_and_after_conversion(folders, write, kind):
    folder = folders / "diffusion_models"
    name, decoded = write(folder, small(kind))
    assert offered(W6A8ModelLoader) == [name]
    model = run(W6A8ModelLoader, unet_name=name, format="w6a8")
    direct = sample(model)
    assert ran_int8(model)
    assert relative_error(direct, sample(comfy.sd.load_diffusion_model_state_dict(decoded))) < 0.03
    converted(folder / name, folder)
    assert torch.equal(sample(run(W6A8ModelLoader, unet_name="result.safetensors")), direct)


@pytest.mark.parametrize("target", ["auto", "int8", "w6a8"])
def test_a_q8_cr_gguf_loads_as_its_safetensors_twin_does(folders, target):
    folder, state = folders / "diffusion_models", small("flux")
    for name in [name for name, tensor in state.items() if "_blocks." in name and tensor.dim() == 2]:
        state |= under(name.removesuffix(".weight"), comfy_layer("int8 convrot", state[name])[0])
    files = write_q8_cr(folder / "a.gguf", state), save(state, folder / "a.safetensors")
    found, wanted = (sample(run(W6A8ModelLoader, unet_name=file.name, format=target)) for file in files)
    assert torch.equal(found, wanted)
    assert relative_error(found, sample(stock_model())) < 0.03


def test_four_bit_layers_pass_through_beside_six_bit_ones(folders):
    state = small("flux")
    for layer, case in (("double_blocks.0.img_mlp.0", "w4a8"), ("double_blocks.0.txt_mlp.0", "nvfp4")):
        state |= under(layer, comfy_layer(case, state[f"{layer}.weight"])[0])
    save(state, folders / "diffusion_models" / "a.safetensors")
    model = run(W6A8ModelLoader, unet_name="a.safetensors")
    assert relative_error(sample(model), sample(stock_model())) < 0.1
    assert model.model.diffusion_model.double_blocks[0].txt_mlp[0].quant_format == "nvfp4"


def as_t5_gguf(folder, state):
    gguf = pytest.importorskip("gguf")
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 12)
    names = {name: table.get_name(name, try_suffixes=(".weight",)) for name in state}
    read = write_gguf(folder / "a.gguf", {names[name]: tensor for name, tensor in state.items()}, "t5encoder")
    return "a.gguf", {name: read[names[name]] for name in state}


@pytest.mark.slow
@pytest.mark.parametrize("write", [as_t5_gguf, as_fp8])
def test_a_text_encoder(folders, write):
    state = small("t5")
    state |= {name: tensor / 8 for name, tensor in state.items() if name.endswith(".q.weight")}  # as T5 is trained
    name, decoded = write(folders / "text_encoders", state)
    assert offered(W6A8TextEncoderLoader) == [name]
    clip = run(W6A8TextEncoderLoader, clip_name=name, type="stable_audio", format="w6a8", keep=r"block\.(?![01]\.)")
    wanted = encode(comfy.sd.load_text_encoder_state_dicts([decoded], clip_type=comfy.sd.CLIPType.STABLE_AUDIO))
    assert relative_error(encode(clip), wanted) < 0.08
    assert ran_int8(clip)
