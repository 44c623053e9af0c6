"""Small models with random weights, under the file names that the templates use.

ComfyUI fixes the size of its large text encoders and of Qwen-Image, so a CLIP-L stands in for the first and a Flux
for the second. Wan, LTX-2 and the VAEs are their own classes, made small.
"""

import json

import torch
from comfy.clip_model import CLIPTextModel
from comfy.ldm.audio.vae_sa3 import SA3AudioVAE
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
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


def _sd3():
    context = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 256}}
    return MMDiT(
        input_size=None, depth=4, patch_size=2, in_channels=16, adm_in_channels=2048, context_embedder_config=context,
        pos_embed_max_size=16, num_patches=256, **on_meta(),
    )  # fmt: skip


def _ltx():
    audio = AudioVAE({"config": LTX})
    return (
        weights(LTXAVModel(**LTX["transformer"], **on_meta()), "model.diffusion_model.")
        | weights(VideoVAE(config=LTX["vae"]), "vae.")
        | weights(audio.autoencoder, "audio_vae.")
        | weights(audio.vocoder, "vocoder.")
    )


def _transformer_vae():
    """One block of Stable Audio 3's, since ComfyUI fixes the size of MiniMax-H3's."""
    block = "decoder.layers.3.transformers.0"
    with torch.device("meta"):
        return weights(SA3AudioVAE(channels=128, transformer_depths=6).get_submodule(block), f"{block}.")


def write(models):
    def put(state, name, *aliases, metadata=None):
        path = save(state, models / f"{name}.safetensors", metadata)
        for alias in aliases:
            (models / f"{alias}.safetensors").symlink_to(path)
        return path

    clip_l, vae, sd3 = weights(clip_module()), weights(TAESD(latent_channels=16)), weights(_sd3())
    large = ("t5xxl_fp16", "umt5_xxl_fp16", "qwen_2.5_vl_7b", "gemma_3_12B_it")
    put(clip_l, "text_encoders/clip_l", *(f"text_encoders/{name}" for name in large))
    put(_clip_g(), "text_encoders/clip_g")
    put(vae, "vae/ae", "vae/qwen_image_vae")
    wan_vae = WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True])
    put(weights(wan_vae), "vae/wan_2.1_vae")
    put(_transformer_vae(), "vae/minimax_h3_video_vae_fp16")

    flux = weights(flux_module(context_in_dim=4096))
    original = put(flux, "diffusion_models/flux1-dev", "diffusion_models/qwen_image_bf16")
    assert convert(original, "-o", original.with_stem("flux1-dev_w6a8")) == 0
    put(weights(wan_module()), *(f"diffusion_models/wan2.2_t2v_{noise}_noise_14B_fp16" for noise in ("high", "low")))

    parts = {"model.diffusion_model.": sd3, "text_encoders.clip_l.transformer.": clip_l, "first_stage_model.": vae}
    bundle = {prefix + name: tensor for prefix, state in parts.items() for name, tensor in state.items()}
    put(bundle, "checkpoints/sd_xl_base_1.0")
    put(_ltx(), "checkpoints/ltx-2-19b-dev", metadata={"config": json.dumps(LTX)})
    layers = {f"diffusion_model.{n.removesuffix('.weight')}": w for n, w in sd3.items() if n.endswith("qkv.weight")}
    for seed, name in enumerate(("first_lora", "second_lora")):
        put(random_lora(layers, rank=4, share=0.05, seed=seed), f"loras/{name}")


def shrink(prompt):
    """A template's prompt for these files: the same links, with tiny pictures and few steps."""
    small = {"width": 64, "height": 64, "length": 9, "frames_number": 9, "steps": 2}
    if any(node["class_type"] == "W6A8Calibrate" for node in prompt.values()):  # a layer needs 256 rows
        small |= {"width": 256, "height": 256}
    for node in prompt.values():
        kind, inputs = node["class_type"], node["inputs"]
        inputs |= {name: value for name, value in small.items() if name in inputs}
        inputs |= {name: 1 for name in ("start_at_step", "end_at_step") if inputs.get(name) == 10}
        if kind in ("CLIPLoader", "DualCLIPLoader"):
            node |= {"class_type": "CLIPLoader", "inputs": CLIP_L}
        if kind == "W6A8Compare":
            inputs["text"] = "a red fox"
        if kind == "W6A8TextEncoderLoader":
            inputs |= CLIP_L | {"clip_name2": "(none)", "ckpt_name": "(none)"}
        if kind in ("W6A8TextEncoderLoader", "W6A8QuantizeTextEncoder"):
            inputs |= ONE_LAYER
    return prompt
