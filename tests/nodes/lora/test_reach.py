"""A LoRA that fits only the model or only the text encoder is not reported as applied to the other."""

import pytest
from support import needs_host, save

needs_host()

from host_support import flux_lora, run, stock_model
from patch_support import glora, noise, pair

from comfy_w6a8.nodes.definitions.lora_loader import W6A8LoraLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.inspection import loras
from comfy_w6a8.ops import W6A8Error
from testbed import random_encoders
from testbed.flux import with_stock_lora

pytestmark = pytest.mark.usefixtures("folders")
QKV = "diffusion_model.double_blocks.0.img_attn.qkv"  # 768 x 256
ENCODER_LAYER = "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q"  # 256 x 256


def on(layer, tensors):
    return {f"{layer}.{name}": tensor for name, tensor in tensors.items()}


FOR_ANOTHER_MODEL = {
    "other names": lambda: on("lora_unet_input_blocks_4_1_proj_in", pair(640, 640)),
    "other shapes": lambda: on(QKV, pair(384, 128)),
    "OFT of other shapes": lambda: on(QKV, {"oft_blocks": noise(24, 16, 16)}),
    "GLoRA of other shapes": lambda: on(QKV, glora(384, 128)),
}


@pytest.fixture
def model(folders):
    return run(W6A8QuantizeModel, model=stock_model())


@pytest.fixture
def clip(folders):
    return random_encoders.t5_xxl(**random_encoders.SMALL_T5).load()


def loaded(folders, lora, **inputs):
    return W6A8LoraLoader.execute(save(lora, folders / "loras" / "a.safetensors").name, **inputs)


@pytest.mark.parametrize("case", FOR_ANOTHER_MODEL)
def test_only_the_text_encoders_part_fits(model, clip, folders, case):
    lora = FOR_ANOTHER_MODEL[case]() | on(ENCODER_LAYER, pair(256, 256))
    result = loaded(folders, lora, model=model, clip=clip, strength_clip=0.5)
    assert result.ui["text"] == ["Nothing reached the model. Only the text encoder changed: 1 layer at strength 0.5."]
    assert result.ui["warnings"][0].startswith("No part of this LoRA fits the model")
    assert not result.args[0].patches and list(result.args[1].patcher.patches)

    with pytest.raises(W6A8Error, match=r"a\.safetensors"):
        loaded(folders, lora, model=model)


def test_the_part_that_fits_has_no_strength(model, clip, folders):
    result = loaded(folders, on(ENCODER_LAYER, pair(256, 256)), model=model, clip=clip, strength_clip=0)
    assert result.ui["text"] == ["Nothing reached the model."] and result.ui["warnings"]
    result = loaded(folders, on(QKV, pair(768, 256)), model=model, clip=clip, strength_model=0)
    assert result.ui["text"] == ["Nothing reached the text encoder."]


def test_only_the_models_part_fits(model, clip, folders):
    result = loaded(folders, on(QKV, pair(768, 256)), model=model, clip=clip)
    assert result.ui == {"text": ["LoRA applied to 1 layer at strength 1. Nothing reached the text encoder."]}
    with pytest.raises(W6A8Error, match="matches the text encoder"):
        loaded(folders, on(QKV, pair(768, 256)), clip=clip)


def test_inspect_names_a_file_of_which_nothing_reached_the_model(model, clip, folders):
    def said(subject, *files):
        return [(lora.text, lora.noisy) for lora in loras.describe(subject, files)]

    idle = with_stock_lora(model, FOR_ANOTHER_MODEL["other names"]())
    assert said(idle, "sdxl") == [("sdxl: nothing reached the model.", True)]
    assert said(clip.patcher, "flux") == [("flux: nothing reached the text encoder.", False)]

    named = loaded(folders, flux_lora(), model=idle).args[0]
    assert said(named, "sdxl", "a.safetensors")[1:] == [("sdxl: nothing reached the model.", True)]
    unnamed = with_stock_lora(idle, flux_lora())
    assert said(unnamed, "sdxl", "flux")[1:] == [("1 of sdxl, flux: nothing reached the model.", True)]
