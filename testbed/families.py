"""Each model family as ComfyUI's real class with random weights, with the arguments of one pass.

    family = FAMILIES["wan"]
    patcher = family.load(family.state("small"))
    patcher.model.apply_model(**family.inputs(patcher))

"small" suits tests on a CPU. "real" has the released widths and fewer blocks, and "whole" all of them.
`comfyui.start()` comes first.
"""

from __future__ import annotations

import copy
import json
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .random_models import on_meta

Config = dict[str, Any]
Shape = tuple[int, ...]
Draw = Callable[..., Tensor]  # normal noise of the given shape, with the batch axis put in front


@dataclass(frozen=True)
class Size:
    config: Config
    latent: Shape
    text: Shape  # tokens, width
    batch: int = 1
    audio: Shape = ()
    detected: bool = True  # ComfyUI works out `config` from the tensors and the metadata
    in_metadata: bool = False  # the file's header carries `config`, as LTX's do


@dataclass(frozen=True)
class Family:
    title: str
    module: str  # ComfyUI's class of the diffusion model
    host_config: str  # its class in comfy.supported_models
    config: Config  # what all sizes share
    sizes: Mapping[str, Size]
    conditions: Callable[[Draw, Size], dict[str, Any]] = lambda draw, size: {}

    def state(self, size: str = "small", device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Tensor]:
        """BF16 weights that keep activations near unit size. They are drawn on `device` and stay there."""
        module = pkgutil.resolve_name(self.module)(**copy.deepcopy(self.config | self.sizes[size].config), **on_meta())
        generator = torch.Generator(device).manual_seed(seed)
        state = {}
        for name, like in module.state_dict().items():
            mean, deviation = distribution(name, like)
            state[name] = (
                torch.empty(like.shape, device=device).normal_(mean, deviation, generator=generator).bfloat16()
            )
        return state

    def metadata(self, size: str = "small") -> dict[str, str]:
        """What the header of a file of this model must hold."""
        spec = self.sizes[size]
        return {"config": json.dumps({"transformer": spec.config})} if spec.in_metadata else {}

    def load(self, state: Mapping[str, Tensor], size: str = "small", **model_options: Any) -> Any:
        """The stock ModelPatcher of a dense or quantized `state`."""
        import comfy.sd

        if self.sizes[size].detected:
            return comfy.sd.load_diffusion_model_state_dict(dict(state), model_options, self.metadata(size))
        return _load_undetected(self.host_config, self.config | self.sizes[size].config, dict(state), model_options)

    def inputs(self, patcher: Any, size: str = "small", batch: int | None = None, seed: int = 1) -> dict[str, Any]:
        """Keyword arguments of `patcher.model.apply_model`. MiniMax-H3 takes a batch of one only."""
        import comfy.utils

        spec, generator = self.sizes[size], torch.Generator().manual_seed(seed)
        batch = batch or spec.batch

        def draw(*shape: int) -> Tensor:
            return torch.randn(batch, *shape, generator=generator).to(patcher.load_device)

        inputs: dict[str, Any] = {"x": draw(*spec.latent), "c_crossattn": draw(*spec.text)}
        inputs["t"] = torch.linspace(0.5, 0.8, batch).to(patcher.load_device)  # so each item has its own modulation
        if spec.audio:
            inputs["x"], inputs["latent_shapes"] = comfy.utils.pack_latents([inputs["x"], draw(*spec.audio)])
        return inputs | self.conditions(draw, spec)


def distribution(name: str, like: Tensor) -> tuple[float, float]:
    """Mean and standard deviation."""
    if like.dim() > 1:
        return 0.0, like[0].numel() ** -0.5
    return (0.0 if name.endswith("bias") else 1.0), 0.02


def _load_undetected(host_config: str, config: Config, state: dict[str, Tensor], options: Config) -> Any:
    """For widths that ComfyUI's detection takes as fixed."""
    import comfy.model_management as memory
    import comfy.model_patcher
    import comfy.supported_models
    import comfy.utils

    device, dtype = memory.get_torch_device(), options.get("dtype", torch.bfloat16)
    described = getattr(comfy.supported_models, host_config)(copy.deepcopy(config))
    described.unet_config.update(config)  # over the widths that the class fixes
    described.quant_config = comfy.utils.detect_layer_quantization(state, "")
    described.custom_operations = options.get("custom_operations")
    stored = None if described.quant_config else dtype
    supported = [dtype] if dtype is torch.float32 else described.supported_inference_dtypes  # or a GPU takes 16 bits
    described.set_inference_dtype(dtype, memory.unet_manual_cast(stored, device, supported))
    patcher = comfy.model_patcher.CoreModelPatcher(described.get_model(state), device, memory.unet_offload_device())
    patcher.model.load_model_weights(state, assign=patcher.is_dynamic())
    return patcher


def _guidance(draw: Draw, size: Size) -> dict[str, Any]:
    return {"guidance": torch.full_like(draw(), 3.5)}


def _first_frame_given(draw: Draw, size: Size) -> dict[str, Any]:
    """Image to video by a mask, which gives the first frame a timestep of its own."""
    mask = torch.ones_like(draw(1, *size.latent[1:]))
    mask[:, :, 0] = 0
    return {"denoise_mask": mask}


def _depths(double: int, single: int) -> Config:
    return {"depth": double, "depth_single_blocks": single}


_FLUX = {
    "in_channels": 16, "out_channels": 16, "patch_size": 2, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56],
    "theta": 10000, "qkv_bias": True, "txt_ids_dims": [], "vec_in_dim": None,
}  # fmt: skip
_FLUX_SMALL = {"hidden_size": 256, "num_heads": 2, "context_in_dim": 256, **_depths(1, 1)}
_FLUX_REAL = {"hidden_size": 3072, "num_heads": 24, "context_in_dim": 4096, **_depths(4, 8)}
_WAN_SMALL = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2}
_WAN_LATENT = (3, 8, 12)

FAMILIES: dict[str, Family] = {}

FAMILIES["flux1"] = Family(
    "Flux.1", "comfy.ldm.flux.model:Flux", "Flux",
    _FLUX | {"vec_in_dim": 768, "guidance_embed": True},
    {"small": Size(_FLUX_SMALL, (16, 16, 16), (8, 256)), "real": Size(_FLUX_REAL, (16, 128, 128), (512, 4096))},
    lambda draw, size: {"y": draw(768), **_guidance(draw, size)},
)  # fmt: skip

FAMILIES["flux2"] = Family(
    "Flux.2", "comfy.ldm.flux.model:Flux", "Flux2",
    _FLUX | {
        "in_channels": 128, "out_channels": 128, "patch_size": 1, "mlp_ratio": 3.0, "axes_dim": [32] * 4,
        "theta": 2000, "qkv_bias": False, "ops_bias": False, "txt_ids_dims": [3], "guidance_embed": True,
        "global_modulation": True, "mlp_silu_act": True,
    },
    {
        "small": Size(_FLUX_SMALL, (128, 8, 8), (8, 256)),
        "real": Size(
            {"hidden_size": 6144, "num_heads": 48, "context_in_dim": 15360, **_depths(1, 3)},
            (128, 64, 64), (512, 15360),
        ),
    },
    _guidance,
)  # fmt: skip

FAMILIES["chroma"] = Family(
    "Chroma", "comfy.ldm.chroma.model:Chroma", "Chroma",
    _FLUX | {"image_model": "chroma", "in_channels": 64, "out_channels": 64, "in_dim": 64},
    {
        "small": Size(
            _FLUX_SMALL | {"out_dim": 256, "hidden_dim": 256, "n_layers": 1}, (16, 16, 16), (8, 256), detected=False
        ),
        "real": Size(_FLUX_REAL | {"out_dim": 3072, "hidden_dim": 5120, "n_layers": 5}, (16, 128, 128), (512, 4096)),
    },
    _guidance,
)  # fmt: skip

FAMILIES["qwen_image"] = Family(
    "Qwen-Image", "comfy.ldm.qwen_image.model:QwenImageTransformer2DModel", "QwenImage",
    {"image_model": "qwen_image"},
    {
        "small": Size(
            {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 256},
            (16, 1, 16, 16), (8, 256), detected=False,
        ),
        "real": Size({"num_layers": 6}, (16, 1, 166, 166), (100, 3584)),
    },
)  # fmt: skip

FAMILIES["z_image"] = Family(
    "Z-Image", "comfy.ldm.lumina.model:NextDiT", "ZImage",
    {
        "image_model": "lumina2", "in_channels": 16, "qk_norm": True, "axes_dims": [32, 48, 48],
        "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True,
        "time_scale": 1000.0, "pad_tokens_multiple": 32,
    },
    {
        "small": Size(
            {"dim": 256, "n_heads": 2, "n_layers": 1, "n_refiner_layers": 1, "cap_feat_dim": 256},
            (16, 16, 16), (8, 256), detected=False,
        ),
        "real": Size({"dim": 3840, "n_heads": 30, "n_layers": 15, "cap_feat_dim": 2560}, (16, 128, 128), (64, 2560)),
    },
    lambda draw, size: {"num_tokens": size.text[0]},
)  # fmt: skip

FAMILIES["wan"] = Family(
    "Wan 14B", "comfy.ldm.wan.model:WanModel", "WAN21_T2V",
    {"model_type": "t2v"},
    {
        "small": Size(_WAN_SMALL, (16, *_WAN_LATENT), (8, 4096)),
        "real": Size({"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 3}, (16, 21, 60, 104), (512, 4096)),
    },
)  # fmt: skip

_LTX_SMALL = {
    "num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 64, "cross_attention_dim": 256,
    "caption_channels": 256,
}  # fmt: skip

FAMILIES["ltx"] = Family(
    "LTX-Video", "comfy.ldm.lightricks.model:LTXVModel", "LTXV",
    {},
    {
        "small": Size(_LTX_SMALL, (128, 3, 4, 6), (8, 256), in_metadata=True),
        "real": Size({"num_layers": 8}, (128, 16, 22, 38), (256, 4096)),
    },
    lambda draw, size: {"attention_mask": None},
)  # fmt: skip

FAMILIES["minimax_h3"] = Family(
    "MiniMax-H3", "comfy.ldm.minimax.model:MiniMaxH3Model", "MiniMaxH3",
    {"token_refiner_num_layers": 1},
    {
        "small": Size(
            {
                "hidden_size": 256, "num_layers": 2, "num_attention_heads": 2, "ffn_hidden_size": 512,
                "text_dim": 128, "time_embed_hidden_size": 256, "time_embed_dim": 128,
            },
            (24, 2, 8, 12), (8, 256), audio=(32, 2, 5),
        ),
        # The text comes at the model's width, as it does once a sampler has run the token refiner.
        "real": Size({"num_layers": 3}, (24, 37, 30, 52), (256, 5376), audio=(32, 2, 207)),
    },
)  # fmt: skip

FAMILIES["sdxl"] = Family(
    "SDXL", "comfy.ldm.modules.diffusionmodules.openaimodel:UNetModel", "SDXL",
    {
        "image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False,
        "num_classes": "sequential", "adm_in_channels": 2816, "use_linear_in_transformer": True,
        "num_head_channels": 64,
    },
    {
        "small": Size(
            {
                "model_channels": 64, "channel_mult": [1, 4], "num_res_blocks": [1, 1], "context_dim": 256,
                "transformer_depth": [0, 1], "transformer_depth_middle": 1, "transformer_depth_output": [0] * 4,
            },
            (4, 16, 16), (8, 256), detected=False,
        ),
        "real": Size(
            {
                "model_channels": 320, "channel_mult": [1, 2, 4], "num_res_blocks": [2, 2, 2], "context_dim": 2048,
                "transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_middle": 10,
                "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
            },
            (4, 128, 128), (77, 2048), batch=2,
        ),
    },
    lambda draw, size: {"y": draw(2816)},
)  # fmt: skip

FAMILIES["krea2"] = Family(
    "Krea 2", "comfy.ldm.krea2.model:SingleStreamDiT", "Krea2",
    {"image_model": "krea2"},
    {
        "small": Size(
            {
                "features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtdim": 128, "txtlayers": 2, "txtheads": 1,
                "txtkvheads": 1,
            },
            (16, 1, 16, 16), (8, 2 * 128), detected=False,
        ),
        "real": Size({"layers": 4}, (16, 1, 128, 128), (128, 12 * 2560)),
        "whole": Size({"layers": 28}, (16, 1, 128, 128), (128, 12 * 2560)),
    },
)  # fmt: skip

# Without its adapter for the text, which runs once for each prompt, Anima is a Cosmos Predict 2.
FAMILIES["anima"] = Family(
    "Anima", "comfy.ldm.cosmos.predict2:MiniTrainDIT", "CosmosT2IPredict2",
    {
        "image_model": "cosmos_predict2", "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16,
        "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
    },
    {
        "small": Size(
            {"model_channels": 256, "num_heads": 2, "num_blocks": 2, "crossattn_emb_channels": 256},
            (16, 2, 8, 12), (8, 256), detected=False,
        ),
        "real": Size({"model_channels": 2048, "num_heads": 16, "num_blocks": 28}, (16, 1, 128, 128), (512, 1024), 2),
    },
)  # fmt: skip

FAMILIES["ideogram4"] = Family(
    "Ideogram 4", "comfy.ldm.ideogram4.model:Ideogram4Transformer2DModel", "Ideogram4",
    {"image_model": "ideogram4"},
    {
        "small": Size(
            {
                "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 256, "intermediate_size": 512,
                "adaln_dim": 256, "llm_features_dim": 256,
            },
            (128, 6, 8), (8, 256), detected=False,
        ),
        "real": Size({"num_layers": 6}, (128, 64, 64), (256, 53248)),
        "whole": Size({"num_layers": 34}, (128, 64, 64), (256, 53248)),
    },
)  # fmt: skip

# Variants whose blocks take other paths.

FAMILIES["wan_i2v"] = replace(
    FAMILIES["wan"], title="Wan image to video", host_config="WAN21_I2V",
    config={"model_type": "i2v", "in_dim": 36},
    sizes={"small": FAMILIES["wan"].sizes["small"]},
    conditions=lambda draw, size: {"c_concat": draw(20, *_WAN_LATENT), "clip_fea": draw(257, 1280)},
)  # fmt: skip

FAMILIES["wan_22"] = replace(
    FAMILIES["wan"], title="Wan 2.2 5B", host_config="WAN22_T2V",
    config={"model_type": "t2v", "in_dim": 48, "out_dim": 48},
    sizes={
        "small": Size(_WAN_SMALL, (48, *_WAN_LATENT), (8, 4096)),
        "real": Size({"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 3}, (48, 21, 44, 80), (512, 4096)),
    },
    conditions=_first_frame_given,
)  # fmt: skip

FAMILIES["ltx_av"] = Family(
    "LTX-2", "comfy.ldm.lightricks.av_model:LTXAVModel", "LTXAV",
    {},
    {
        "small": Size(
            _LTX_SMALL | {
                "num_attention_heads": 2, "attention_head_dim": 128, "rope_type": "split",
                "use_middle_indices_grid": True, "audio_num_attention_heads": 2, "audio_cross_attention_dim": 128,
                "connector_num_attention_heads": 2, "connector_num_layers": 1,
            },
            (128, 3, 4, 6), (8, 512), audio=(8, 10, 16), in_metadata=True,
        ),
        "real": Size(
            {"num_layers": 3, "rope_type": "split", "use_middle_indices_grid": True},
            (128, 16, 22, 38), (256, 2 * 3840), audio=(8, 126, 16), in_metadata=True,
        ),
    },
    _first_frame_given,
)  # fmt: skip

FAMILIES["qwen_edit"] = replace(
    FAMILIES["qwen_image"], title="Qwen-Image-Edit",
    config={"image_model": "qwen_image", "default_ref_method": "index_timestep_zero"},
    sizes={"small": FAMILIES["qwen_image"].sizes["small"]},
    conditions=lambda draw, size: {"ref_latents": [draw(16, 1, 8, 12)]},
)  # fmt: skip
