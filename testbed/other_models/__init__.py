"""The diffusion models of ComfyUI 0.33 that `families.FAMILIES` lacks. All come in the small size.

family = OTHER_MODELS["sd3"]
patcher = family.load(family.state(), dtype=torch.float32)
patcher.model.apply_model(**family.inputs(patcher))
"""

from __future__ import annotations

from dataclasses import replace

from ..families import FAMILIES, Family
from . import audio, image, shape, video
from .whole import WHOLE

OTHER_MODELS: dict[str, Family] = image.MODELS | video.MODELS | audio.MODELS | shape.MODELS
OTHER_MODELS |= {
    name: replace(OTHER_MODELS[name], sizes={**OTHER_MODELS[name].sizes, "whole": size}) for name, size in WHOLE.items()
}
ALL_MODELS = FAMILIES | OTHER_MODELS

# ComfyUI fixes the widths of an encoder in each of these, which has tens of millions of weights.
HEAVY = frozenset({"ace_step", "wan_animate", "wan_humo"})

# Classes of comfy.supported_models, under the class that is built with the same network.
SAME_NETWORK = {
    "SD15": ("SD15_instructpix2pix", "Stable_Zero123"),
    "SDXL": (
        "SD20", "SD21UnclipL", "SD21UnclipH", "SD_X4Upscaler", "LotusD", "SDXLRefiner", "SDXL_instructpix2pix",
        "SSD1B", "Segmind_Vega", "KOALA_700M", "KOALA_1B",
    ),
    "SVD_img2vid": ("SV3D_u", "SV3D_p"),
    "PixArtSigma": ("PixArtAlpha",),
    "HunyuanDiT": ("HunyuanDiT1",),
    "Flux": ("FluxInpaint", "LongCatImage"),
    "HunyuanVideo": ("HunyuanVideoSkyreelsI2V",),
    "HunyuanVideo15": ("HunyuanVideo15_SR_Distilled", "HunyuanImage21Refiner"),
    "CosmosT2V": ("CosmosI2V",),
    "CosmosI2VPredict2": ("CosmosT2IPredict2",),
    "Kandinsky5": ("Kandinsky5Image",),
    "CogVideoX_I2V": ("CogVideoX_Inpaint",),
    "WAN21_T2V": ("WAN21_FlowRVS",),
    "WAN21_I2V": ("WAN21_FunControl2V",),
    "WAN21_Camera": ("WAN22_Camera",),
    "Hunyuan3Dv2": ("Hunyuan3Dv2mini",),
}  # fmt: skip

NOT_BUILT: dict[str, str] = {
    **{name: f"same network as {built}" for built, names in SAME_NETWORK.items() for name in names},
    "Anima": "the network of CosmosT2IPredict2, behind an adapter for the text whose widths are fixed",
    "MiniMaxMusic3": "cannot be made small: its 36 blocks of width 2048 are fixed",
    "RT_DETR_v4": "an object detector, which does not denoise",
    "DepthAnything3": "a depth estimator, which does not denoise",
    "SAM3": "a segmenter, which does not denoise",
    "SAM31": "a segmenter, which does not denoise",
}
