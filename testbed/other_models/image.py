"""Models that make pictures."""

from __future__ import annotations

from typing import Any

import torch

from ..families import FAMILIES, Draw, Family, Size
from .small import all_tokens, guidance, small, token_count

MODELS: dict[str, Family] = {}

_TWO_AND_TWO = {"hidden_size": 256, "num_heads": 2, "context_in_dim": 256, "depth": 2, "depth_single_blocks": 2}

MODELS["sd15"] = Family(
    "Stable Diffusion 1.5", FAMILIES["sdxl"].module, "SD15",
    {
        "image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False,
        "num_heads": 8,
    },
    small(
        {
            "model_channels": 64, "channel_mult": [1, 2], "num_res_blocks": [1, 1], "context_dim": 256,
            "transformer_depth": [0, 1], "transformer_depth_middle": 1, "transformer_depth_output": [0] * 4,
        },
        (4, 8, 12),
    ),
)  # fmt: skip

MODELS["cascade_c"] = Family(
    "Stable Cascade, stage C", "comfy.ldm.cascade.stage_c:StageC", "Stable_Cascade_C",
    {"stable_cascade_stage": "c"},
    small(
        {
            "c_cond": 128, "c_hidden": [128, 128], "nhead": [2, 2], "blocks": [[1, 1], [1, 1]], "c_clip_text": 256,
            "c_clip_text_pooled": 256, "c_clip_img": 256,
        },
        (16, 4, 6),
    ),
    lambda draw, size: {"clip_text": draw(*size.text), "clip_text_pooled": draw(1, 256), "clip_img": draw(1, 256)},
)  # fmt: skip

MODELS["cascade_b"] = Family(
    "Stable Cascade, stage B", "comfy.ldm.cascade.stage_b:StageB", "Stable_Cascade_B",
    {"stable_cascade_stage": "b"},
    small(
        {
            "c_cond": 128, "c_hidden": [128, 128], "nhead": [-1, 2], "blocks": [[1, 1], [1, 1]], "c_clip": 256,
            "block_repeat": [[1, 1], [2, 2]], "level_config": ["CT", "CTA"],
        },
        (4, 16, 24),
    ),
    lambda draw, size: {"effnet": draw(16, 2, 3), "clip": draw(1, 256)},
)  # fmt: skip

# The first block has the second attention of SD 3.5 Medium, and the last one does not update the text.
MODELS["sd3"] = Family(
    "Stable Diffusion 3.5", "comfy.ldm.modules.diffusionmodules.mmdit:OpenAISignatureMMDITWrapper", "SD3",
    {"in_channels": 16, "patch_size": 2, "input_size": None, "qk_norm": "rms", "x_block_self_attn_layers": [0]},
    small(
        {
            "depth": 2, "num_blocks": 3, "adm_in_channels": 256, "num_patches": 64, "pos_embed_max_size": 8,
            "context_embedder_config": {
                "target": "torch.nn.Linear", "params": {"in_features": 256, "out_features": 128},
            },
        },
        (16, 8, 12),
    ),
    lambda draw, size: {"y": draw(256)},
)  # fmt: skip

MODELS["aura_flow"] = Family(
    "AuraFlow", "comfy.ldm.aura.mmdit:MMDiT", "AuraFlow",
    {},
    small(
        {
            "dim": 256, "n_heads": 1, "n_layers": 4, "n_double_layers": 2, "global_conddim": 256,
            "cond_seq_dim": 256, "max_seq": 64,
        },
        (4, 8, 12),
    ),
)  # fmt: skip

# Its position embedding divides by zero unless the sides average more than 32.
MODELS["pixart"] = Family(
    "PixArt Sigma", "comfy.ldm.pixart.pixartms:PixArtMS", "PixArtSigma",
    {"image_model": "pixart_sigma", "micro_condition": False, "pe_interpolation": 1},
    small({"hidden_size": 256, "num_heads": 4, "depth": 2, "caption_channels": 256}, (4, 4, 64)),
)  # fmt: skip

# Four blocks are the fewest of which one takes a skip connection.
MODELS["hunyuan_dit"] = Family(
    "HunyuanDiT", "comfy.ldm.hydit.models:HunYuanDiT", "HunyuanDiT",
    {"image_model": "hydit"},
    small(
        {
            "hidden_size": 128, "num_heads": 2, "depth": 4, "text_states_dim": 256, "text_states_dim_t5": 128,
            "text_len": 8, "text_len_t5": 6,
        },
        (4, 8, 12),
    ),
    lambda draw, size: {
        "text_embedding_mask": all_tokens(draw, 8),
        "encoder_hidden_states_t5": draw(6, 128),
        "text_embedding_mask_t5": all_tokens(draw, 6),
    },
)  # fmt: skip

MODELS["ovis"] = Family(
    "Ovis-Image", FAMILIES["flux1"].module, "FluxSchnell",
    FAMILIES["flux1"].config | {
        "vec_in_dim": None, "guidance_embed": False, "yak_mlp": True, "txt_norm": True, "txt_ids_dims": [1, 2],
    },
    small(_TWO_AND_TWO, (16, 8, 12)),
)  # fmt: skip

MODELS["chroma_radiance"] = Family(
    "Chroma Radiance", "comfy.ldm.chroma_radiance.model:ChromaRadiance", "ChromaRadiance",
    FAMILIES["chroma"].config | {
        "image_model": "chroma_radiance", "in_channels": 3, "out_channels": 3, "nerf_hidden_size": 64,
        "nerf_max_freqs": 8, "nerf_tile_size": 512, "nerf_final_head_type": "conv", "use_x0": True,
        "nerf_embedder_dtype": torch.float32, "use_sequential_txt_ids": False,
    },
    small(
        _TWO_AND_TWO | {
            "out_dim": 256, "hidden_dim": 128, "n_layers": 1, "patch_size": 4,
            "nerf_depth": 2, "nerf_mlp_ratio": 1,
        },
        (3, 16, 24),
    ),
    lambda draw, size: guidance(draw),
)  # fmt: skip

MODELS["hidream"] = Family(
    "HiDream-I1", "comfy.ldm.hidream.model:HiDreamImageTransformer2DModel", "HiDream",
    {"image_model": "hidream", "patch_size": 2, "in_channels": 16, "axes_dims_rope": [64, 32, 32]},
    small(
        {
            "num_attention_heads": 1, "num_layers": 2, "num_single_layers": 2, "caption_channels": [256, 256],
            "text_emb_dim": 256, "llama_layers": [0, 1, 2, 2], "max_resolution": [16, 16],
        },
        (16, 8, 12),
    ),
    lambda draw, size: {"y": draw(256), "encoder_hidden_states_llama3": draw(3, *size.text)},
)  # fmt: skip


def _prompt_as_tokens(draw: Draw, size: Size) -> dict[str, Any]:
    """HiDream-O1 keeps the keys and values of the first `ar_len` tokens, so its second pass takes another path."""
    tokens, patches = size.text[0], size.latent[1] * size.latent[2] // 32**2
    input_ids = (draw(tokens).abs() * 50).long().clamp(max=255)
    positions = torch.arange(tokens + patches, device=input_ids.device).expand(len(input_ids), 3, -1)
    return {"input_ids": input_ids, "position_ids": positions, "ar_len": tokens - 1}


MODELS["hidream_o1"] = Family(
    "HiDream-O1", "comfy.ldm.hidream_o1.model:HiDreamO1Transformer", "HiDreamO1",
    {"image_model": "hidream_o1"},
    small(
        {
            "text_config_overrides": {
                "vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
                "num_attention_heads": 2, "num_key_value_heads": 1,
            },
            "vision_config_overrides": {
                "hidden_size": 64, "num_heads": 1, "intermediate_size": 64, "depth": 0, "num_position_embeddings": 16,
            },
        },
        (3, 96, 128),
    ),
    _prompt_as_tokens,
)  # fmt: skip

MODELS["lumina2"] = Family(
    "Lumina 2", FAMILIES["z_image"].module, "Lumina2",
    {"image_model": "lumina2", "in_channels": 16, "qk_norm": True, "axes_lens": [300, 512, 512]},
    small(
        {
            "dim": 128, "n_heads": 2, "n_kv_heads": 1, "axes_dims": [16, 24, 24], "n_layers": 2, "cap_feat_dim": 256,
            "n_refiner_layers": 2,
        },
        (16, 8, 12),
    ),
    token_count,
)  # fmt: skip

MODELS["z_image_pixel"] = Family(
    "Z-Image in pixel space", "comfy.ldm.lumina.model:NextDiTPixelSpace", "ZImagePixelSpace",
    FAMILIES["z_image"].config | {"image_model": "zimage_pixel", "in_channels": 3, "use_x0": True},
    small(
        {
            "dim": 256, "n_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": 256, "patch_size": 8,
            "decoder_hidden_size": 128, "decoder_num_res_blocks": 2,
        },
        (3, 32, 48),
    ),
    token_count,
)  # fmt: skip

_PIXEL_DIT = {
    "hidden_size": 128, "num_groups": 2, "patch_depth": 2, "pixel_attn_hidden_size": 128, "pixel_num_groups": 2,
    "patch_size": 4, "txt_embed_dim": 256, "txt_max_length": 8,
}  # fmt: skip

MODELS["pixel_dit"] = Family(
    "PixelDiT", "comfy.ldm.pixeldit.model:PixDiT_T2I", "PixelDiTT2I",
    {"image_model": "pixeldit_t2i"},
    small(_PIXEL_DIT, (3, 16, 24)),
)  # fmt: skip

MODELS["pid"] = Family(
    "PiD", "comfy.ldm.pixeldit.pid:PidNet", "PiD",
    {"image_model": "pid", "pit_lq_inject": True},
    small(_PIXEL_DIT | {"lq_hidden_dim": 64, "lq_num_res_blocks": 1, "lq_interval": 1, "sr_scale": 1}, (3, 16, 24)),
    lambda draw, size: {"lq_latent": draw(16, 2, 3), "degrade_sigma": draw().sigmoid()},
)  # fmt: skip

_OMNIGEN = {"hidden_size": 128, "num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": [16, 24, 24]}


def _reference_picture(draw: Draw, size: Size) -> dict[str, Any]:
    return token_count(draw, size) | {"ref_latents": [draw(16, 4, 8)]}


MODELS["omnigen2"] = Family(
    "OmniGen2", "comfy.ldm.omnigen.omnigen2:OmniGen2Transformer2DModel", "Omnigen2",
    {"image_model": "omnigen2", "timestep_scale": 1000.0},
    small(_OMNIGEN | {"num_layers": 2, "text_feat_dim": 256}, (16, 8, 12)),
    _reference_picture,
)  # fmt: skip

MODELS["boogu"] = Family(
    "Boogu-Image", "comfy.ldm.boogu.model:BooguTransformer2DModel", "Boogu",
    {"image_model": "boogu"},
    small(_OMNIGEN | {"num_layers": 2, "num_double_stream_layers": 2, "instruction_feat_dim": 256}, (16, 8, 12)),
    _reference_picture,
)  # fmt: skip

MODELS["hunyuan_image"] = Family(
    "HunyuanImage 2.1", "comfy.ldm.hunyuan_video.model:HunyuanVideo", "HunyuanImage21",
    {
        "image_model": "hunyuan_video", "in_channels": 64, "out_channels": 64, "patch_size": [1, 1], "theta": 256,
        "axes_dim": [64, 64], "mlp_ratio": 4.0, "qkv_bias": True, "vec_in_dim": None, "guidance_embed": False,
        "byt5": False, "meanflow": False, "meanflow_sum": False, "use_cond_type_embedding": False,
        "vision_in_dim": None,
    },
    small(_TWO_AND_TWO, (64, 4, 6)),
)  # fmt: skip

MODELS["lens"] = Family(
    "Lens", "comfy.ldm.lens.model:LensTransformer2DModel", "Lens",
    {"image_model": "lens"},
    # Its feed-forward is 8 / 3 as wide as the block, and can be packed only if that is a whole multiple of 64.
    small({"num_layers": 2, "num_attention_heads": 3, "enc_hidden_dim": 64}, (128, 4, 6)),
)  # fmt: skip

MODELS["mage_flow"] = Family(
    "Mage-Flow", "comfy.ldm.mage_flow.model:MageFlowTransformer2DModel", "MageFlow",
    {"image_model": "mage_flow"},
    small({"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256}, (128, 4, 6)),
)  # fmt: skip

MODELS["joy_image"] = Family(
    "JoyImage", "comfy.ldm.joyimage.model:JoyImageTransformer3DModel", "JoyImage",
    {"image_model": "joyimage"},
    small({"hidden_size": 256, "num_attention_heads": 2, "num_layers": 2, "text_dim": 256}, (16, 1, 8, 12)),
)  # fmt: skip

MODELS["ernie"] = Family(
    "ERNIE-Image", "comfy.ldm.ernie.model:ErnieImageModel", "ErnieImage",
    {"image_model": "ernie"},
    small(
        {"hidden_size": 256, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 512, "text_in_dim": 128},
        (128, 4, 6), (8, 128),
    ),
)  # fmt: skip
