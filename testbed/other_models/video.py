"""Models that make video."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..families import FAMILIES, Config, Draw, Family, Size
from .small import all_tokens, guidance, small, token_count

MODELS: dict[str, Family] = {}

_FRAMES = (3, 8, 12)
_LATENT = (16, *_FRAMES)

# The batch is the frames of one video.
MODELS["svd"] = Family(
    "Stable Video Diffusion", FAMILIES["sdxl"].module, "SVD_img2vid",
    FAMILIES["sdxl"].config | {
        "in_channels": 8, "adm_in_channels": 768, "use_temporal_resblock": True, "use_temporal_attention": True,
        "extra_ff_mix_layer": True, "use_spatial_context": True, "merge_strategy": "learned_with_images",
        "video_kernel_size": [3, 1, 1],
    },
    small(
        {
            "model_channels": 64, "channel_mult": [1, 2], "num_res_blocks": [1, 1], "context_dim": 256,
            "transformer_depth": [0, 1], "transformer_depth_middle": 1, "transformer_depth_output": [0] * 4,
        },
        (4, 8, 12), (1, 256),
    ),
    lambda draw, size: {"y": draw(768), "c_concat": draw(*size.latent), "num_video_frames": len(draw())},
)  # fmt: skip

# The last block does not update the text. ComfyUI insists on the released width of the video's feed-forward.
MODELS["mochi"] = Family(
    "Mochi", "comfy.ldm.genmo.joint_model.asymm_models_joint:AsymmDiTJoint", "GenmoMochi",
    {
        "image_model": "mochi_preview", "in_channels": 12, "learn_sigma": False, "qk_norm": True, "qkv_bias": False,
        "out_bias": True, "posenc_preserve_area": True, "timestep_scale": 1000.0, "use_t5": True,
    },
    small(
        {
            "depth": 2, "num_heads": 2, "hidden_size_x": 256, "hidden_size_y": 128, "mlp_ratio_x": 48.0,
            "mlp_ratio_y": 3.0, "t5_feat_dim": 256, "t5_token_length": 8,
        },
        (12, *_FRAMES),
    ),
    lambda draw, size: token_count(draw, size) | {"attention_mask": all_tokens(draw, size.text[0])},
)  # fmt: skip

_HUNYUAN_MODULE = "comfy.ldm.hunyuan_video.model:HunyuanVideo"
_HUNYUAN = {
    "image_model": "hunyuan_video", "in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "theta": 256,
    "axes_dim": [16, 56, 56], "mlp_ratio": 4.0, "qkv_bias": True, "vec_in_dim": 768, "guidance_embed": True,
    "byt5": False, "meanflow": False, "meanflow_sum": False, "use_cond_type_embedding": False, "vision_in_dim": None,
}  # fmt: skip
_HUNYUAN_SMALL = {"hidden_size": 256, "num_heads": 2, "context_in_dim": 256, "depth": 2, "depth_single_blocks": 2}

MODELS["hunyuan_video"] = Family(
    "HunyuanVideo", _HUNYUAN_MODULE, "HunyuanVideo",
    _HUNYUAN,
    small(_HUNYUAN_SMALL, _LATENT),
    lambda draw, size: {"y": draw(768), **guidance(draw)},
)  # fmt: skip

# A guiding frame has a modulation of its own, which the blocks apply to a range of tokens.
MODELS["hunyuan_video_i2v"] = Family(
    "HunyuanVideo image to video", _HUNYUAN_MODULE, "HunyuanVideoI2V",
    _HUNYUAN | {"in_channels": 33},
    small(_HUNYUAN_SMALL, _LATENT, batch=1),
    lambda draw, size: {
        "y": draw(768), "c_concat": draw(17, *_FRAMES), "guiding_frame_index": torch.zeros_like(draw()),
        **guidance(draw),
    },
)  # fmt: skip

MODELS["hunyuan_video_15"] = Family(
    "HunyuanVideo 1.5", _HUNYUAN_MODULE, "HunyuanVideo15",
    _HUNYUAN | {
        "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vec_in_dim": None, "guidance_embed": False,
        "use_cond_type_embedding": True,
    },
    small(_HUNYUAN_SMALL | {"depth_single_blocks": 0, "vision_in_dim": 128}, (32, 3, 4, 6)),
    lambda draw, size: {"c_concat": draw(33, *size.latent[1:]), "clip_fea": draw(5, 128)},
)  # fmt: skip

_COSMOS = {
    "max_img_h": 16, "max_img_w": 16, "max_frames": 4, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1,
    "pos_emb_cls": "rope3d", "use_adaln_lora": True, "extra_per_block_abs_pos_emb": True,
}  # fmt: skip
_COSMOS_SMALL = {"model_channels": 256, "num_heads": 2, "num_blocks": 2, "crossattn_emb_channels": 256}

MODELS["cosmos"] = Family(
    "Cosmos", "comfy.ldm.cosmos.model:GeneralDIT", "CosmosT2V",
    _COSMOS | {
        "image_model": "cosmos", "in_channels": 16, "block_x_format": "THWBD", "affline_emb_norm": True,
        "extra_per_block_abs_pos_emb_type": "learnable",
    },
    small(_COSMOS_SMALL, _LATENT),
)  # fmt: skip


def _first_frame_given(draw: Draw, size: Size) -> dict[str, Any]:
    """The mask gives that frame a timestep of its own."""
    mask = torch.ones_like(draw(1, *size.latent[1:]))
    mask[:, :, 0] = 0
    return {"c_concat": 1 - mask, "denoise_mask": mask}


MODELS["cosmos_predict2"] = Family(
    "Cosmos Predict 2 image to video", "comfy.ldm.cosmos.predict2:MiniTrainDIT", "CosmosI2VPredict2",
    _COSMOS | {"image_model": "cosmos_predict2", "in_channels": 17, "rope_enable_fps_modulation": False},
    small(_COSMOS_SMALL, _LATENT),
    _first_frame_given,
)  # fmt: skip

MODELS["kandinsky5"] = Family(
    "Kandinsky 5", "comfy.ldm.kandinsky5.model:Kandinsky5", "Kandinsky5",
    {"image_model": "kandinsky5"},
    small({"model_dim": 256, "ff_dim": 512, "time_dim": 128, "in_text_dim": 256, "num_visual_blocks": 2}, _LATENT),
    lambda draw, size: {"y": draw(768), "c_concat": draw(17, *size.latent[1:])},
)  # fmt: skip

_COGVIDEO_MODULE = "comfy.ldm.cogvideo.model:CogVideoXTransformer3DModel"
# The position embedding needs a width that is a multiple of three.
_COGVIDEO_SMALL = {
    "num_attention_heads": 3, "num_layers": 2, "time_embed_dim": 128, "text_embed_dim": 256, "max_text_seq_length": 8,
    "sample_frames": 9, "sample_height": 8, "sample_width": 12,
}  # fmt: skip

MODELS["cogvideox"] = Family(
    "CogVideoX", _COGVIDEO_MODULE, "CogVideoX_T2V",
    {"image_model": "cogvideox", "use_learned_positional_embeddings": True},
    small(_COGVIDEO_SMALL, _LATENT),
)  # fmt: skip

MODELS["cogvideox_15"] = Family(
    "CogVideoX 1.5 image to video", _COGVIDEO_MODULE, "CogVideoX_I2V",
    {"image_model": "cogvideox", "in_channels": 32, "patch_size_t": 2, "use_rotary_positional_embeddings": True},
    small(_COGVIDEO_SMALL | {"ofs_embed_dim": 128}, (16, 4, 8, 12)),
    lambda draw, size: {"c_concat": draw(*size.latent), "ofs": torch.full_like(draw(), 2.0)},
)  # fmt: skip

# The first block has weights for each stream, and the second shares them. A batch is a prompt and its negative.
MODELS["seedvr2"] = Family(
    "SeedVR2", "comfy.ldm.seedvr.model:NaDiT", "SeedVR2",
    {"image_model": "seedvr2", "norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True},
    small({"vid_dim": 256, "heads": 2, "num_layers": 2, "mm_layers": 1, "txt_in_dim": 128}, _LATENT, (8, 128)),
    lambda draw, size: {"condition": draw(17, *_FRAMES)},
)  # fmt: skip


def _wan(
    title: str,
    module: str,
    host_config: str,
    config: Config,
    conditions: Callable[[Draw, Size], dict[str, Any]] = lambda draw, size: {},
    batch: int = 2,
) -> Family:
    sizes = small(FAMILIES["wan"].sizes["small"].config | {"text_dim": 256} | config, _LATENT, batch=batch)
    return Family(title, f"comfy.ldm.wan.{module}", host_config, {"image_model": "wan2.1"}, sizes, conditions)


def _start_picture(draw: Draw, channels: int = 20) -> dict[str, Any]:
    return {"c_concat": draw(channels, *_FRAMES), "clip_fea": draw(5, 1280)}


MODELS["wan_causal"] = _wan("Wan, autoregressive", "ar_model:CausalWanModel", "WAN21_CausalAR_T2V", {})

MODELS["wan_vace"] = _wan(
    "Wan VACE", "model:VaceWanModel", "WAN21_Vace",
    {"vace_layers": 2, "vace_in_dim": 96},
    lambda draw, size: {"vace_context": draw(1, 96, *_FRAMES), "vace_strength": [0.8]},
)  # fmt: skip

MODELS["wan_camera"] = _wan(
    "Wan Fun Camera", "model:CameraWanModel", "WAN21_Camera",
    {"in_dim": 32, "in_dim_control_adapter": 6},
    lambda draw, size: _start_picture(draw, 16) | {"camera_conditions": draw(6, 3, 64, 96)},
)  # fmt: skip

MODELS["wan_s2v"] = _wan(
    "Wan S2V", "model:WanModel_S2V", "WAN22_S2V",
    {"audio_dim": 64, "audio_inject_layers": [0, 1]},
    lambda draw, size: {"audio_embed": draw(25, 64, 12), "reference_latent": draw(16, 1, 8, 12)},
)  # fmt: skip

MODELS["wan_humo"] = _wan(
    "HuMo", "model:HumoWanModel", "WAN21_HuMo",
    {},
    lambda draw, size: {"audio_embed": draw(3, 8, 5, 1280)},
)  # fmt: skip

# A block for the face follows every fifth block. The face's encoder takes pictures of 512 pixels only.
MODELS["wan_animate"] = _wan(
    "Wan Animate", "model_animate:AnimateWanModel", "WAN22_Animate",
    {"in_dim": 36, "num_layers": 5},
    lambda draw, size: (
        _start_picture(draw) | {"pose_latents": draw(16, 2, 8, 12), "face_pixel_values": draw(3, 1, 512, 512)}
    ),
    batch=1,
)  # fmt: skip

MODELS["wan_animate2"] = _wan(
    "Wan Animate 2", "model_animate2:WanAnimate2Model", "WAN_Animate2",
    {},
    lambda draw, size: _start_picture(draw) | {"pose_latents": draw(16, 2, 8, 12)},
)  # fmt: skip


def _pose_and_reference(draw: Draw, size: Size) -> dict[str, Any]:
    return _start_picture(draw, 4) | {"pose_latents": draw(20, 3, 4, 6), "reference_latent": draw(20, 1, 8, 12)}


MODELS["wan_scail"] = _wan("SCAIL", "model:SCAILWanModel", "WAN21_SCAIL", {}, _pose_and_reference)

MODELS["wan_scail2"] = _wan("SCAIL 2", "model:SCAIL2WanModel", "WAN21_SCAIL2", {}, _pose_and_reference)

MODELS["wan_dancer"] = _wan(
    "WanDancer", "model_wandancer:WanDancerModel", "WAN22_WanDancer",
    {"in_dim": 36, "audio_inject_layers": [0, 1]},
    lambda draw, size: _start_picture(draw) | {"clip_fea_ref": draw(5, 1280), "audio_embed": draw(12, 35)},
)  # fmt: skip
