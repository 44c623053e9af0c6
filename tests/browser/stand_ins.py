"""Small models with random weights, under the file names that the templates use.

ComfyUI fixes the size of its large text encoders, so a CLIP-L stands in for them. A Flux stands in for Qwen-Image,
Z-Image and Krea 2, and a picture's VAE for MiniMax-H3's. The other models and VAEs are their own classes, made small.
"""

import json
import re

import torch
from comfy.clip_model import CLIPTextModel
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.ldm.wan.vae import WanVAE
from comfy.taesd.taesd import TAESD
from support import convert, save

from testbed.random_models import clip_module, flux_module, on_meta, random_lora, randomise, wan_module

CLIP_L = {"clip_name": "clip_l.safetensors", "type": "sd3"}  # which pads its output to the width of T5-XXL
CLIP_G = {"num_hidden_layers": 32, "hidden_size": 1280, "num_attention_heads": 20, "intermediate_size": 5120}
ONE_LAYER = {"keep": r"^(?!.*layers\.0\.mlp\.fc1)"}  # of a text encoder, since the CPU quantizes slowly
LTX = {
    "transformer": {
        "num_layers": 1, "attention_head_dim": 8, "cross_attention_dim": 256, "audio_attention_head_dim": 8,
        "audio_cross_attention_dim": 256, "caption_channels": 2048, "connector_num_attention_heads": 2,
        "connector_num_layers": 1,
    },
    "vae": {
        "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "encoder_base_channels": 8,
        "decoder_base_channels": 8, "blocks": [*[["compress_all", 1]] * 3, ["res_x", 1]],
    },
    "audio_vae": {
        "model": {"params": {"ddconfig": {
            "double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2, "out_ch": 2,
            "ch": 128, "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "norm_type": "pixel",
            "causality_axis": "height", "mid_block_add_attention": False,
        }}},
    },
    "vocoder": {"upsample_initial_channel": 64},
}  # fmt: skip


def weights(module, prefix=""):
    return {prefix + name: tensor for name, tensor in randomise(module, torch.bfloat16).items()}


def _clip_g():
    """700 million weights take long to draw, so every layer is a copy of one. FP8 halves the file."""
    config = CLIP_G | {"num_hidden_layers": 1, "hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 0}
    one = randomise(CLIPTextModel(config, None, **on_meta()), torch.float8_e4m3fn)
    layers = range(CLIP_G["num_hidden_layers"])
    return {
        name.replace("layers.0.", f"layers.{layer}."): tensor.clone()
        for name, tensor in one.items()
        for layer in (layers if "layers.0." in name else [0])
    }


def _minimax_h3():
    sizes = {"hidden_size": 256, "ffn_hidden_size": 512, "time_embed_hidden_size": 256, "time_embed_dim": 128}
    depths = {"num_layers": 1, "token_refiner_num_layers": 1}
    return weights(MiniMaxH3Model(num_attention_heads=2, text_dim=4096, **sizes, **depths, **on_meta()))


def _lora(state):
    """On the first block's layers of attention."""
    layers = {
        f"diffusion_model.{name.removeprefix('model.diffusion_model.').removesuffix('.weight')}": weight
        for name, weight in state.items()
        if re.search(r"(^|\.)(double_|transformer_)?blocks\.0\.\w*attn1?\..*weight", name) and weight.dim() == 2
    }
    return random_lora(layers, rank=4, share=0.05, seed=0)


def _ltx():
    audio = AudioVAE({"config": LTX})
    return (
        weights(LTXAVModel(**LTX["transformer"], **on_meta()), "model.diffusion_model.")
        | weights(VideoVAE(config=LTX["vae"]), "vae.")
        | weights(audio.autoencoder, "audio_vae.")
        | weights(audio.vocoder, "vocoder.")
    )


def write(models):
    def put(state, name, *aliases, metadata=None):
        path = save(state, models / f"{name}.safetensors", metadata)
        for alias in aliases:
            (models / f"{alias}.safetensors").symlink_to(path)
        return path

    large = (
        "t5xxl_fp16", "umt5_xxl_fp8_e4m3fn_scaled", "qwen_2.5_vl_7b_fp8_scaled", "gemma_3_12B_it_fp4_mixed",
        "qwen_3_4b", "qwen3vl_4b_fp8_scaled", "qwen3vl_32b_minimax_h3_nvfp4_awq",
    )  # fmt: skip
    put(weights(clip_module()), "text_encoders/clip_l", *(f"text_encoders/{name}" for name in large))
    put(_clip_g(), "text_encoders/clip_g")
    put(weights(TAESD(latent_channels=16)), "vae/ae", "vae/qwen_image_vae", "vae/minimax_h3_audio_vae_fp32")
    put(weights(TAESD(latent_channels=24)), "vae/minimax_h3_video_vae_int8_convrot")
    put(weights(WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])), "vae/wan_2.1_vae")

    flux = weights(flux_module(context_in_dim=4096))
    others = ("qwen_image_fp8_e4m3fn", "z_image_turbo_bf16", "krea2_turbo_int8_convrot")
    original = put(flux, "diffusion_models/flux1-dev", *(f"diffusion_models/{name}" for name in others))
    assert convert(original, "-o", original.with_stem("flux1-dev_w6a8_00001_")) == 0
    put(_lora(flux), "loras/Qwen-Image-Lightning-8steps-V1.0")

    wan, noises = weights(wan_module()), ("high_noise", "low_noise")
    put(wan, *(f"diffusion_models/wan2.2_t2v_{noise}_14B_fp8_scaled" for noise in noises))
    put(_lora(wan), *(f"loras/wan2.2_t2v_lightx2v_4steps_lora_v1.1_{noise}" for noise in noises))

    put(minimax := _minimax_h3(), "diffusion_models/minimax_h3_fl2va_pruned_int8_convrot")
    put(_lora(minimax), "loras/minimax_h3_fl2v_turbo_8step_v1.0_comfyui_bf16")

    put(ltx := _ltx(), "checkpoints/ltx-2.3-22b-dev-fp8", metadata={"config": json.dumps(LTX)})
    put(_lora(ltx), "loras/ltx_2.3_22b_distilled_1.1_lora_dynamic_fro09_avg_rank_111_bf16")


def shrink(prompt):
    """A template's prompt for these files: the same links, with tiny pictures and few steps."""
    small = {"width": 64, "height": 64, "length": 9, "frames_number": 9, "steps": 2}
    if any(node["class_type"] == "W6A8Calibrate" for node in prompt.values()):  # a layer needs 256 rows
        small |= {"width": 256, "height": 256}
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        inputs |= {name: value for name, value in small.items() if name in inputs}
        inputs |= {name: 1 for name in ("start_at_step", "end_at_step") if inputs.get(name) == 2}
        if kind in ("CLIPLoader", "DualCLIPLoader"):
            node |= {"class_type": "CLIPLoader", "inputs": CLIP_L}
        if kind == "ManualSigmas":
            inputs["sigmas"] = "1.0, 0.5, 0.0"
        if kind == "VAEDecodeAudio":  # MiniMax-H3's VAE for sound has one size, which is large
            node |= {"class_type": "EmptyAudio", "inputs": {"duration": 1, "sample_rate": 32000, "channels": 2}}
        if kind == "W6A8Compare":
            inputs["text"] = "a red fox"
        if kind == "W6A8TextEncoderLoader":
            inputs |= CLIP_L | {"clip_name2": "(none)", "ckpt_name": "(none)"}
        if kind in ("W6A8TextEncoderLoader", "W6A8QuantizeTextEncoder"):
            inputs |= ONE_LAYER
    return prompt
