"""What kind of model a source is, from its names and shapes alone. The names are those that ComfyUI's loaders go by."""

from __future__ import annotations

import math
import re
from enum import Enum

from ..formats import MARKER
from .base import Source


class ModelKind(Enum):
    """What to call such a file, and the node that opens it."""

    MODEL = "a diffusion model", "Load Diffusion Model (W6A8)"  # and whatever no other row describes
    CHECKPOINT = "an all-in-one checkpoint", "Load Checkpoint (W6A8)"
    TEXT_ENCODER = "a text encoder", "Load Text Encoder (W6A8)"
    TRANSFORMER_VAE = "a VAE", "Load VAE (W6A8)"

    CONVOLUTIONAL_VAE = "a VAE of convolutions", "Load VAE"
    LORA = "a LoRA", "Load LoRA"
    CONTROLNET = "a ControlNet", "Load ControlNet Model"
    T2I_ADAPTER = "a T2I adapter", "Load ControlNet Model"
    MODEL_PATCH = "a model patch", "Load Model Patch"
    CLIP_VISION = "an image encoder", "Load CLIP Vision"
    STYLE_MODEL = "a style model", "Load Style Model"
    GLIGEN = "a GLIGEN model", "Load GLIGEN Model"
    UPSCALER = "an upscale model", "Load Upscale Model"
    LATENT_UPSCALER = "a latent upscale model", "Load Latent Upscale Model"
    AUDIO_ENCODER = "an audio encoder", "Load Audio Encoder"
    PHOTOMAKER = "a PhotoMaker model", "Load PhotoMaker Model"
    IP_ADAPTER = "an IP-Adapter or a face adapter", "the loader of its node pack"
    HYPERNETWORK = "a hypernetwork", "Load Hypernetwork"
    EMBEDDING = "an embedding", "embedding:NAME in a prompt"
    BACKGROUND_REMOVAL = "a background removal model", "Load Background Removal Model"
    FRAME_INTERPOLATION = "a frame interpolation model", "Load Frame Interpolation Model"
    GEOMETRY = "a MoGe model", "Load MoGe Model"
    OPTICAL_FLOW = "an optical flow model", "Load Optical Flow Model"

    def __init__(self, noun: str, loader: str) -> None:
        self.noun, self.loader = noun, loader

    @property
    def loads_quantized(self) -> bool:
        return self in (ModelKind.MODEL, ModelKind.CHECKPOINT, ModelKind.TEXT_ENCODER, ModelKind.TRANSFORMER_VAE)


# Each signature is a regex for the start of a tensor's name. The first row of a table that matches wins.
Signatures = dict[ModelKind, tuple[str, ...]]

# These come first: a file of theirs may hold an output layer, or a whole diffusion model, too.
_DECISIVE: Signatures = {
    ModelKind.AUDIO_ENCODER: (r"model\.encoder\.embed_positions\.weight$",),  # Whisper
    ModelKind.MODEL_PATCH: (
        r"controlnet_blocks\.0\.y_rms\.",  # Qwen-Image, DiffSynth
        r"controlnet_patch_embedding\.",  # Wan, Uni3C
        r"(model\.diffusion_model\.)?project_modules\.",  # SUPIR
    ),
    ModelKind.CONTROLNET: (
        r"(control_model\.)?zero_convs\.0\.",  # SD1, SD2, SDXL
        r"controlnet_(cond_embedding|down_blocks|blocks|single_blocks)\.",  # diffusers, SD3, Flux, Qwen-Image
        r"after_proj_list\.",  # HunyuanDiT
        r"lora_controlnet$",
    ),
}
# The output layers of diffusion models. A file that has one is a model, whatever adapters were merged into it.
_OUTPUT_LAYER = (
    r"((model\.)?diffusion_model\.|(model\.){1,2}|net\.)?"
    r"(head\.modulation$|(all_)?final_(layer|linear)\.|proj_out\.weight$|out\.2\.weight$)"
)
_TEXT_ENCODER = (
    r"text_model\.encoder\.layers\.0\.|transformer\.resblocks\.0\.",  # CLIP
    r"encoder\.block\.0\.layer\.0\.SelfAttention\.",  # T5
    r"model\.encoder\.layers\.0\.(mixer|pre_self_attn_layernorm)\.",  # Jina CLIP, T5Gemma
    r"bert\.encoder\.layer\.0\.",
    r"(language_model\.)?model\.(language_model\.)?(embed_tokens|layers\.0\.(self_attn|post_attention_layernorm))\.",
    r"layers\.0\.self_attn\.sinks$",  # gpt-oss
)
_PARTS: Signatures = {
    ModelKind.TEXT_ENCODER: _TEXT_ENCODER,  # first, because some have a vision or an audio tower
    ModelKind.CONTROLNET: (r"control_img_in\.", r"backbone\.(0\.0|10\.blocks\.0)\.weight$"),  # Qwen-Image Fun, Cascade
    ModelKind.T2I_ADAPTER: (r"(adapter\.)?body\.0\.(in_conv|block2|resnets\.0\.block1)\.",),
    ModelKind.MODEL_PATCH: (
        r"lllite_",
        r"feature_embedder\.mid_layer_norm\.",  # USO
        r"control_all_x_embedder\.",  # Z-Image Fun
        r"(.*duration_head\.)?attention_pooler\.query_tokens$",  # LTX
        r"audio_proj\.proj1\.",  # MultiTalk, InfiniteTalk
    ),
    ModelKind.PHOTOMAKER: (r"(id_encoder\.)?fuse_module\.",),
    ModelKind.CLIP_VISION: (
        r"vision_model\.encoder\.layers\.0\.|visual\.transformer\.resblocks\.0\.",  # CLIP, SigLIP
        r"(encoder\.)?layer\.0\.layer_scale2\.lambda1$",  # DINOv2, DINOv3
    ),
    ModelKind.STYLE_MODEL: (r"style_embedding$", r"redux_down\."),
    ModelKind.GLIGEN: (r"(.*\.)?position_net\.null_positive_feature$",),
    ModelKind.IP_ADAPTER: (r"ip_adapter\w*\.", r".*\.(to_k_ip|ip_adapter_\w+)\.", r"pulid_(ca|encoder)\.|id_adapter\."),
    ModelKind.AUDIO_ENCODER: (r"(wav2vec2\.)?feature_extractor\.conv_layers\.0\.",),
    ModelKind.LATENT_UPSCALER: (
        r"blocks\.0\.block\.0\.conv\.weight$|up\.0\.block\.0\.conv1\.conv\.weight$",  # HunyuanVideo 1.5
        r"post_upsample_res_blocks\.0\.",  # LTX
    ),
    ModelKind.UPSCALER: (
        r"(params(_ema)?\.|module\.)?(conv_first\.weight$|conv_after_body\.)",  # SwinIR, HAT, DAT and their kin
        r"model\.1\.sub\.0\.|body\.0\.weight$|block_1\.c1_r\.",  # ESRGAN, its compact form, SPAN
        r"residual_layer\.0\.residual_layer\.|m_head\.|fea_conv\.|sub_mean\.",  # OmniSR, SCUNet, DCTLSA, IPT
        r"conv_body_first\.|encoderlayer_0\.|style_network\.|de_net\.",  # GFPGAN, Uformer, AuraSR, MM-RealSR
        r"body\.0\.(estimator|local_block)\.",  # Retinexformer, SeemoRe
    ),
    ModelKind.HYPERNETWORK: (r"(320|640|768|1024|1280)\.[01]\.linear",),
    ModelKind.EMBEDDING: (r"(emb_params|clip_l|clip_g|string_to_param\.\*)$",),
    ModelKind.BACKGROUND_REMOVAL: (r"bb\.layers\.1\.blocks\.0\.attn\.",),
    ModelKind.FRAME_INTERPOLATION: (r"extract\.extract_sublevels\.", r"(module\.|flownet\.)?block(0|s\.0)\.lastconv\."),
    ModelKind.GEOMETRY: (r"(model\.)?(points_head|head\.upsample_blocks)\.",),
    ModelKind.OPTICAL_FLOW: (r"update_block\.",),
}

_LORA = re.compile(r"lora[._](up|down|mid|[AB])\b|_lora\.(up|down)|\.(lokr_|hada_|oft_|diff(_b)?$)")
_BUNDLED = r"(first_stage_model|vae|pretransform|text_encoders|cond_stage_model|conditioner)\."
_IN_CHECKPOINT = r"model\.(diffusion_model|model)\."
_VAE_PART = re.compile(r"((first_stage_model|vae|model)\.)?((en|de)coder|loss|(post_)?quant_conv|conv[12])\.")
_OTHER_VAES = (
    r"geo_decoder\.cross_attn_decoder\.",  # Hunyuan3D
    r"gs\.base_offset_scale$",  # TripoSplat
    r"student\.dconv_encoder\.",  # Mage
    r"pre_block\.attn\.zero_k_bias$|dec_in_proj\.",  # MiniMax's audio
    r"taesd_decoder\.|vquantizer\.codebook\.|vocoder\.",
)
_NO_VAE = r"encoder\.(lyric_encoder|pan_blocks)\."  # ACE-Step 1.5 and RT-DETR also have an encoder and a decoder
_TRANSFORMER_SHARE = 0.5  # of a VAE's weights. Convolutions stay dense, so one with less in Linear layers gains little


def _has(names: str, *signatures: str) -> bool:
    return bool(re.search(f"^(?:{'|'.join(signatures)})", names, re.MULTILINE))


def _first_match(table: Signatures, names: str) -> ModelKind | None:
    return next((kind for kind, signatures in table.items() if _has(names, *signatures)), None)


def _weight_shapes(source: Source) -> dict[str, tuple[int, ...]]:
    return {name: entry.spec.shape for name, entry in source.tensors.items() if len(entry.spec.shape) > 1}


def _is_vae(names: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    convolves = any(len(shape) > 2 for shape in shapes.values()) and any("decoder." in name for name in shapes)
    is_autoencoder = convolves and sum(bool(_VAE_PART.match(name)) for name in shapes) > 0.9 * len(shapes)
    return is_autoencoder and not _has(names, _NO_VAE)


def vae_kind(source: Source) -> ModelKind:
    """Of a source that is known to be a VAE."""
    shapes = _weight_shapes(source).values()
    in_matrices = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
    is_quantized = any(name.endswith(f".{MARKER}") for name in source.tensors)
    if is_quantized or in_matrices > _TRANSFORMER_SHARE * sum(map(math.prod, shapes)):
        return ModelKind.TRANSFORMER_VAE
    return ModelKind.CONVOLUTIONAL_VAE


def model_kind(source: Source) -> ModelKind:
    names, shapes = "\n".join(source.tensors), _weight_shapes(source)
    if decided := _first_match(_DECISIVE, names):
        return decided
    if sum(bool(_LORA.search(name)) for name in shapes) > 0.9 * len(shapes):
        return ModelKind.LORA

    has_output = _has(names, _OUTPUT_LAYER)
    if (has_output or _has(names, _IN_CHECKPOINT)) and _has(names, _BUNDLED):
        return ModelKind.CHECKPOINT
    if not has_output and (part := _first_match(_PARTS, names)):
        return part
    if _is_vae(names, shapes) or (not has_output and _has(names, *_OTHER_VAES)):
        return vae_kind(source)
    return ModelKind.MODEL
