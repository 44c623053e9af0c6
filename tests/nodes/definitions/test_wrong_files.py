"""A file in the wrong loader, or of a kind that no loader opens quantized, is refused before any work."""

import importlib

import pytest
import torch
from support import convert, dynamic_vram_off, needs_host, save, toy_model

needs_host()

import folder_paths
from host_support import small

from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader, W6A8TextEncoderLoader
from comfy_w6a8.nodes.definitions.vae_loader import W6A8VAELoader
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import Entry, OwnFormat
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source, checks
from comfy_w6a8.ops.sources.model_kinds import ModelKind, model_kind
from testbed.random_models import clip_module, on_meta, t5_module, wan_module

FLUX = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 256, "context_in_dim": 256, "hidden_size": 256,
    "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 10000,
    "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
}  # fmt: skip
UNET = {
    "image_size": 32, "in_channels": 4, "model_channels": 64, "hint_channels": 3, "num_res_blocks": [1],
    "channel_mult": [1], "num_heads": 2, "use_spatial_transformer": True, "transformer_depth": [1],
    "transformer_depth_middle": 1, "context_dim": 64,
}  # fmt: skip
VISION = {
    "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64, "num_channels": 3,
    "hidden_act": "gelu", "patch_size": 14, "image_size": 28, "model_type": "clip_vision_model", "projection_dim": 64,
    "layer_norm_eps": 1e-6, "use_swiglu_ffn": False,
}  # fmt: skip


def built(path, *arguments, takes_operations=True, device="meta", **config):
    """One of ComfyUI's own classes, without weights. `device` is for what it computes as it is built."""

    def state():
        module, _, name = path.rpartition(".")
        cls = getattr(importlib.import_module(module), name)
        with torch.device(device), dynamic_vram_off():
            return cls(*arguments, **config, **(on_meta() if takes_operations else {})).state_dict()

    return pytest.param(state, id=path)


def named(*names):
    """For files whose classes ComfyUI does not have, or builds from the file itself."""
    return pytest.param(lambda: dict.fromkeys(names, torch.empty(64, 64, device="meta")), id=names[0])


def plain(path, *arguments, **config):
    return built(path, *arguments, takes_operations=False, **config)


OTHER_KINDS = {
    ModelKind.CONTROLNET: [
        built("comfy.cldm.cldm.ControlNet", **UNET),
        built("comfy.ldm.flux.controlnet.ControlNetFlux", **FLUX),
        built("comfy.ldm.flux.controlnet.ControlNetFlux", **FLUX, mistoline=True),
        built("comfy.ldm.qwen_image.controlnet.QwenImageControlNetModel", num_layers=1),
        built("comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel"),
        built("comfy.ldm.hydit.controlnet.HunYuanControlNet"),
        built("comfy.cldm.mmdit.ControlNet", num_blocks=1, depth=2, input_size=None, num_patches=4),
        built("comfy.ldm.cascade.controlnet.ControlNet", bottleneck_mode="large", proj_blocks=[0]),
        named("control_model.zero_convs.0.0.weight", "model.diffusion_model.out.2.weight", "vae.a.weight"),
        named("lora_controlnet", "input_blocks.1.1.proj_in.up"),
    ],
    ModelKind.T2I_ADAPTER: [
        plain("comfy.t2i_adapter.adapter.Adapter", sk=True),
        plain("comfy.t2i_adapter.adapter.Adapter_light"),
    ],
    ModelKind.MODEL_PATCH: [
        built("comfy_extras.nodes_model_patch.QwenImageBlockWiseControlNet", num_layers=1),
        built("comfy_extras.nodes_model_patch.MultiTalkModelPatch", num_layers=1),
        built("comfy.ldm.lumina.controlnet.ZImage_Control"),
        built("comfy.ldm.wan.uni3c.WanUni3CControlnet", num_layers=1),
        built("comfy.ldm.supir.supir_modules.SUPIR"),
        plain("comfy.ldm.lightricks.duration_head.DurationHead"),
        named("lllite_conditioning1.conv1.weight"),
        named("feature_embedder.mid_layer_norm.bias"),
    ],
    ModelKind.CLIP_VISION: [
        built("comfy.clip_model.CLIPVisionModelProjection", VISION, None),
        built("comfy.image_encoders.dino2.Dinov2Model", VISION, None),
    ],
    ModelKind.STYLE_MODEL: [
        plain("comfy.ldm.flux.redux.ReduxImageEncoder"),
        plain("comfy.t2i_adapter.adapter.StyleAdapter"),
    ],
    ModelKind.AUDIO_ENCODER: [
        built("comfy.audio_encoders.wav2vec2.Wav2Vec2Model", num_layers=1),
        named("model.encoder.conv1.weight", "model.encoder.embed_positions.weight", "proj_out.weight"),
    ],
    ModelKind.PHOTOMAKER: [plain("comfy_extras.nodes_photomaker.PhotoMakerIDEncoder")],
    ModelKind.LATENT_UPSCALER: [
        plain("comfy.ldm.hunyuan_video.upsampler.SRModel3DV2", 4, 4),
        named("post_upsample_res_blocks.0.conv2.bias"),
    ],
    ModelKind.UPSCALER: [
        plain("spandrel.architectures.SwinIR.SwinIR", device="cpu", depths=[1], num_heads=[6]),
        plain("spandrel.architectures.DAT.DAT", device="cpu"),
        plain("spandrel.architectures.ESRGAN.ESRGAN", num_blocks=1),
    ],
    ModelKind.FRAME_INTERPOLATION: [
        plain("comfy_extras.frame_interpolation_models.ifnet.IFNet"),
        plain("comfy_extras.frame_interpolation_models.film_net.FILMNet"),
    ],
    ModelKind.OPTICAL_FLOW: [plain("torchvision.models.optical_flow.raft_large")],
    ModelKind.BACKGROUND_REMOVAL: [named("bb.layers.1.blocks.0.attn.relative_position_index")],
    ModelKind.GEOMETRY: [named("points_head.input_blocks.0.weight"), named("head.upsample_blocks.0.0.0.weight")],
    ModelKind.GLIGEN: [named("model.diffusion_model.position_net.null_positive_feature")],
    ModelKind.IP_ADAPTER: [named("ip_adapter.1.to_k_ip.weight"), named("pulid_ca.0.to_q.weight")],
    ModelKind.HYPERNETWORK: [named("768.0.linear.0.weight")],
    ModelKind.EMBEDDING: [named("emb_params"), named("clip_g", "clip_l")],
}  # fmt: skip


def source_of(state):
    return Source("a.safetensors", {name: Entry.of(tensor) for name, tensor in state.items()})


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    ("kind", "state"),
    [pytest.param(kind, *case.values, id=case.id) for kind, cases in OTHER_KINDS.items() for case in cases],
)
def test_what_no_loader_opens_quantized_is_refused_by_kind(kind, state):
    with pytest.raises(W6A8Error, match=f"this is {kind.noun}, which no loader opens quantized.*{kind.loader}"):
        checks.refuse_other_kinds(source_of(state()))


def wan_with_infinite_talk():
    return wan_module().state_dict() | {"audio_proj.proj1.weight": torch.empty(64, 64)}


def ace_step_with_its_encoder_and_decoder():
    known_by = {"encoder.lyric_encoder.layers.0.input_layernorm.weight": torch.empty(64)}
    return toy_model(prefix="decoder.") | known_by | {"decoder.proj_in.1.weight": torch.empty(64, 64, 2)}


def vit():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return transformers.ViTModel(transformers.ViTConfig()).state_dict()


@pytest.mark.parametrize(
    "state",
    [
        built("comfy.ldm.wan.model.VaceWanModel", num_layers=1, vace_layers=1, vace_in_dim=96),
        built("comfy.ldm.wan.model.CameraWanModel", num_layers=1),
        built("comfy.ldm.wan.model.WanModel_S2V", num_layers=1),
        built("comfy.ldm.wan.model.HumoWanModel", num_layers=1),
        built("comfy.ldm.wan.model_animate.AnimateWanModel", num_layers=5),
        ace_step_with_its_encoder_and_decoder,
        wan_with_infinite_talk,
        toy_model,
        vit,
    ],
)
def test_a_model_converts_whatever_adapters_it_holds_and_whatever_its_family(state):
    source = source_of(state())
    assert model_kind(source) is ModelKind.MODEL
    plan = make_plan(source, Options())
    assert plan.conversions() and not plan.needs_pack


def test_the_image_encoder_of_a_checkpoint_stays_as_it_is():
    state = toy_model(prefix="model.") | toy_model(prefix="conditioner.main_image_encoder.model.")
    converted = make_plan(source_of(state), Options(include=".")).conversions()
    assert converted and all(name.startswith("model.") for name in converted)


def test_the_command_line_refuses_a_controlnet(tmp_path, capsys):
    state = {name: tensor for name, tensor in small("flux").items() if not name.startswith("final_layer")}
    path = save(state | {"controlnet_blocks.0.weight": torch.ones(256, 256)}, tmp_path / "canny.safetensors")
    assert convert(path, "-o", tmp_path / "out.safetensors") == 1
    assert "canny.safetensors: this is a ControlNet" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def zeros(module):
    return {name: torch.zeros(tensor.shape, dtype=torch.half) for name, tensor in module.state_dict().items()}


def transformer_vae():
    return toy_model(prefix="decoder.") | {"decoder.conv_out.weight": torch.ones(3, 4, 1), "encoder.a": torch.ones(1)}


FILES = {
    ModelKind.MODEL: lambda: small("flux"),
    ModelKind.CHECKPOINT: lambda: under("model.diffusion_model.", small("flux")) | under("vae.", transformer_vae()),
    ModelKind.TEXT_ENCODER: lambda: zeros(t5_module("t5_config_base.json", num_layers=1, vocab_size=64)),
    ModelKind.TRANSFORMER_VAE: transformer_vae,
    ModelKind.CONVOLUTIONAL_VAE: lambda: {"decoder.conv_in.weight": torch.ones(8, 4, 3, 3)},
    ModelKind.STYLE_MODEL: lambda: toy_model() | {"redux_down.weight": torch.ones(64, 64)},
}
LOADERS = {
    "diffusion_models": lambda name: W6A8ModelLoader.execute(unet_name=name),
    "checkpoints": lambda name: W6A8CheckpointLoader.execute(ckpt_name=name),
    "text_encoders": lambda name: W6A8TextEncoderLoader.execute(clip_name=name, type="stable_diffusion"),
    "vae": lambda name: W6A8VAELoader.execute(vae_name=name),
}
TAKES = {
    "diffusion_models": (ModelKind.MODEL, ModelKind.CHECKPOINT),
    "checkpoints": (ModelKind.MODEL, ModelKind.CHECKPOINT),
    "text_encoders": (ModelKind.TEXT_ENCODER,),
    "vae": (ModelKind.TRANSFORMER_VAE, ModelKind.CONVOLUTIONAL_VAE),
}


@pytest.fixture
def refusal(folders, monkeypatch):
    """What a loader says of a file, where nothing can be quantized."""
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "vae", ([str(folders / "vae")], {".safetensors"}))
    monkeypatch.delattr(OwnFormat, "encode")

    def said(folder, state):
        save(state, folders / folder / "a.safetensors")
        with pytest.raises(W6A8Error, match=r"a\.safetensors: ") as error:
            LOADERS[folder]("a.safetensors")
        return str(error.value)

    return said


@pytest.mark.parametrize(
    ("folder", "kind"), [(folder, kind) for folder in LOADERS for kind in FILES if kind not in TAKES[folder]]
)
def test_a_file_in_the_wrong_loader_names_the_right_one(refusal, folder, kind):
    said = refusal(folder, FILES[kind]())
    assert f"this is {kind.noun}" in said and said.endswith(f"with {kind.loader}.")


@pytest.mark.parametrize("folder", LOADERS)
def test_a_model_that_comfyui_does_not_know(refusal, folder):
    assert "ComfyUI does not recognise this" in refusal(folder, toy_model())


def test_a_model_without_a_tensor_that_comfyui_knows_it_by(refusal):
    state = {name: tensor for name, tensor in small("wan").items() if name != "blocks.0.ffn.0.weight"}
    assert "blocks.0.ffn.0" in refusal("diffusion_models", state)


def test_a_clip_with_its_vision_tower_is_a_text_encoder():
    state = clip_module().state_dict() | {"vision_model.encoder.layers.0.mlp.fc1.weight": torch.empty(64, 64)}
    assert model_kind(source_of(state)) is ModelKind.TEXT_ENCODER
