"""Hook LoRAs through ComfyUI's own nodes, on whole models that have packed and dense layers. The weights are random."""

import pytest
import torch
from safetensors.torch import load_file
from support import needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.hooks
import comfy.sd
from host_support import encode, flux_lora, run, sample, stock_model, with_clip_hooks

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.loading import model_copy
from testbed import random_encoders
from testbed.flux import with_stock_lora
from testbed.random_models import random_lora

pytestmark = pytest.mark.usefixtures("folders")


@pytest.mark.parametrize("layers", ["img_mlp", "_blocks."])
def test_a_hook_on_a_loaded_file_with_kept_layers(layers):
    name = run(W6A8Save, model=run(W6A8QuantizeModel, model=stock_model(), keep="img_mlp"))["text"][0]
    model = run(W6A8ModelLoader, unet_name=name.partition("/")[2])
    assert type(model.model.diffusion_model.double_blocks[0].img_mlp[0].weight) is torch.nn.Parameter
    lora = {key: tensor for key, tensor in flux_lora(0.6).items() if layers in key}

    before, expected = sample(model), sample(with_stock_lora(stock_model(), lora))
    result = sample(model, hooks=comfy.hooks.create_hook_lora(lora, 1.0, 0))
    assert relative_error(result, expected) < 0.2 * relative_error(before, expected)
    assert torch.equal(sample(model), before)


@pytest.mark.parametrize("layer", ["embed_tokens", "down_proj", "up_proj"])
def test_set_clip_hooks_on_an_embedding_a_kept_layer_and_a_packed_one(folders, layer):
    encoder = random_encoders.qwen3_4b(**random_encoders.SMALL_QWEN3)
    quantized = run(W6A8QuantizeTextEncoder, clip=encoder.load(), auto_calibrate="never", keep="down_proj")
    clip = encoder.load(compat.relabel(load_file(folders / "output" / run(W6A8Save, clip=quantized)["text"][0])))
    model_copy.take_over(clip.patcher)
    weights = {key.removesuffix(".weight"): weight for key, weight in encoder.state.items() if layer in key}
    lora = random_lora({f"text_encoders.qwen3_4b.transformer.{name}": w for name, w in weights.items()}, 4, 0.6)

    before, expected = encode(clip), encode(comfy.sd.load_lora_for_models(None, encoder.load(), lora, 0, 1)[1])
    hooked = with_clip_hooks(clip, comfy.hooks.create_hook_lora(lora, 0, 1.0))
    assert relative_error(encode(hooked), expected) < 0.25 * relative_error(before, expected)
    assert torch.equal(encode(clip), before)
