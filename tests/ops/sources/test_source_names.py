"""Foreign names become ComfyUI's. The oracles are ComfyUI's own converters and, in reverse, those of diffusers."""

import pytest
import torch
from source_support import assert_matches, comfy_layer, converted, under
from support import convert, needs_host, save, toy_model

from testbed.metrics import relative_error

needs_host()
diffusers = pytest.importorskip("diffusers")

import comfy.model_detection
import comfy.utils
from diffusers.loaders import single_file_utils

from comfy_w6a8.ops.formats import Entry, dense_weight
from comfy_w6a8.ops.sources import Source, open_source, rename
from testbed.random_models import randomise

pytestmark = pytest.mark.slow

FLUX = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}


def shapes_of(name, **config):
    with torch.device("meta"):
        return getattr(diffusers, name)(**config)


def narrow(name, **config):
    """Random tensors with the model's names and rows but two columns, so that models of any size are cheap."""
    state = shapes_of(name, **config).state_dict()
    return {key: torch.randn(tensor.shape[:1] + (2,) * (tensor.dim() - 1)) for key, tensor in state.items()}


def renamed(state):
    source = Source("model", {name: Entry.of(tensor) for name, tensor in state.items()})
    rename.to_comfy(source)
    assert source.notes
    result = {name: entry.read() for name, entry in source.tensors.items()}
    assert all(entry.spec == (result[name].shape, result[name].dtype) for name, entry in source.tensors.items())
    return result


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("FluxTransformer2DModel", FLUX | {"guidance_embeds": True}),
        (
            "SD3Transformer2DModel",
            {"num_layers": 3, "num_attention_heads": 3, "caption_projection_dim": 192, "qk_norm": "rms_norm"}
            | {"dual_attention_layers": (0,)},
        ),
        ("AuraFlowTransformer2DModel", {"num_mmdit_layers": 2, "num_single_dit_layers": 2}),
        ("PixArtTransformer2DModel", {"num_layers": 2, "caption_channels": 4096}),
        ("ZImageTransformer2DModel", {"n_layers": 2}),
    ],
)
def test_as_comfy_renames_transformers(name, config):
    state = narrow(name, **config)
    torch.testing.assert_close(renamed(state), comfy.model_detection.convert_diffusers_mmdit(dict(state)))


SDXL = {
    "block_out_channels": (320, 640, 1280), "transformer_layers_per_block": (1, 2, 10), "cross_attention_dim": 2048,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"), "use_linear_projection": True,
    "addition_embed_type": "text_time", "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816,
}  # fmt: skip


@pytest.mark.parametrize("config", [{"cross_attention_dim": 768}, SDXL], ids=["SD1", "SDXL"])
def test_as_comfy_renames_unets(config):
    model = comfy.model_detection.model_config_from_diffusers_unet(
        shapes_of("UNet2DConditionModel", **config).state_dict()
    )
    state, table = narrow("UNet2DConditionModel", **config), comfy.utils.unet_to_diffusers(model.unet_config)
    torch.testing.assert_close(renamed(state), {table[name]: tensor for name, tensor in state.items()})


@pytest.mark.parametrize(
    ("name", "config", "back"),
    [
        ("WanTransformer3DModel", {"num_layers": 2, "image_dim": 64, "added_kv_proj_dim": 64}, "wan_transformer"),
        ("WanVACETransformer3DModel", {"num_layers": 2, "vace_layers": [0, 1]}, "wan_transformer"),
        ("LTXVideoTransformer3DModel", {"num_layers": 2}, "ltx_transformer_checkpoint"),
        ("Flux2Transformer2DModel", FLUX, "flux2_transformer_checkpoint"),
        ("ChromaTransformer2DModel", FLUX | {"num_attention_heads": 24}, "chroma_transformer_checkpoint"),
    ],
)
def test_diffusers_renames_the_result_back(name, config, back):
    state = narrow(name, **config)
    result = renamed(state)
    assert result.keys() != state.keys()
    if name.startswith(("Flux2", "Chroma")):  # their first files call the weight of a norm its scale
        norms = [key for key, tensor in result.items() if tensor.dim() == 1 and key.endswith(".weight")]
        result = {key.replace(".weight", ".scale") if key in norms else key: t for key, t in result.items()}
    torch.testing.assert_close(getattr(single_file_utils, f"convert_{back}_to_diffusers")(result), state)


def test_hunyuan_video_gets_the_names_and_shapes_of_comfys_class():
    model = shapes_of("HunyuanVideoTransformer3DModel", num_layers=2, num_single_layers=2)
    source = Source("model", {name: Entry.of(tensor) for name, tensor in model.state_dict().items()})
    rename.to_comfy(source)
    result = {name: torch.empty(entry.spec.shape, device="meta") for name, entry in source.tensors.items()}
    wanted = comfy.model_detection.model_config_from_unet(result, "").get_model(result, device="meta").diffusion_model
    assert {name: t.shape for name, t in result.items()} == {name: t.shape for name, t in wanted.state_dict().items()}


def test_a_diffusers_model_of_no_known_kind_gets_a_note(tmp_path):
    (note,) = open_source(save(toy_model(), tmp_path / "diffusion_pytorch_model.safetensors")).notes
    assert "keeps its names" in note.text


def test_open_clip_is_split_as_comfy_splits_it(tmp_path):
    shapes = {"attn.in_proj_weight": (384, 128), "attn.in_proj_bias": (384,), "attn.out_proj.weight": (128, 128)}
    shapes |= {"mlp.c_fc.weight": (256, 128), "mlp.c_proj.weight": (128, 256), "ln_1.weight": (128,)}
    shapes = {f"transformer.resblocks.{i}.{name}": shape for i in (0, 1) for name, shape in shapes.items()}
    shapes |= {"positional_embedding": (77, 128), "token_embedding.weight": (99, 128), "text_projection": (128, 64)}
    state = {name: torch.randn(shape) for name, shape in (shapes | {"ln_final.bias": (128,)}).items()}
    result = converted(save(state, tmp_path / "a.safetensors"), tmp_path)
    assert_matches(result, comfy.utils.clip_text_transformers_convert(state, "", ""))
    assert "text_model.encoder.layers.1.self_attn.k_proj.weight_s_rel" in result


@pytest.mark.parametrize("prefix", ["", "language_model.model."])
def test_language_models_get_comfys_prefix(prefix):
    state = {name: torch.randn(2) for name in ("embed_tokens.weight", "layers.0.mlp.gate_proj.weight", "norm.weight")}
    torch.testing.assert_close(renamed({prefix + name: t for name, t in state.items()}), under("model", state))


@pytest.fixture
def flux():
    return randomise(shapes_of("FluxTransformer2DModel", **FLUX | {"num_attention_heads": 2}), torch.float32)


@pytest.mark.parametrize("case", ["e4m3", "nvfp4", "w4a8"])
def test_quantized_layers_keep_their_scales_when_they_are_joined(tmp_path, flux, case):
    state, decoded = dict(flux), dict(flux)
    for name in [name for name in flux if "blocks" in name and flux[name].dim() == 2]:
        parts, decoded[name] = comfy_layer(case, flux[name])
        state |= under(name.removesuffix(".weight"), parts)
    converted(save(state, tmp_path / "a.safetensors"), tmp_path)
    result = open_source(tmp_path / "result.safetensors")
    wanted = comfy.model_detection.convert_diffusers_mmdit(decoded)
    assert result.stored["double_blocks.1.img_attn.qkv"].format.name == "w6a8_int8"
    assert (result.stored["double_blocks.1.img_attn.proj"].format.name == "w6a8_int8") == (case == "e4m3")
    for layer in result.stored:
        weight = dense_weight(layer, result.by_layer()[layer]).read()
        assert relative_error(weight, wanted[f"{layer}.weight"]) < 0.023


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("transformer_blocks.1.attn.to_k.weight", None, "to_k.weight, which is joined with it, is missing"),
        ("transformer_blocks.1.attn.to_k.weight", torch.ones(256, 3), "cannot be joined"),
        ("novel_blocks.0.weight", torch.ones(2, 2), "no place for novel_blocks.0.weight"),
    ],
)
def test_a_model_that_does_not_fit_its_names_is_refused(tmp_path, capsys, flux, name, tensor, message):
    state = {key: value for key, value in (flux | {name: tensor}).items() if value is not None}
    assert convert(save(state, tmp_path / "a.safetensors"), "--dry-run") == 1
    assert message in capsys.readouterr().err
