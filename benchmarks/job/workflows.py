"""The workflows, as `name: (node id, inputs)`. An input that is not given here has its default."""

from __future__ import annotations

from typing import Any

Workflow = dict[str, tuple[str, dict[str, Any]]]

PROMPT = "A lighthouse on a rocky coast at dusk, with waves that break below it"
FLUX_FILES = ("flux1_int8.safetensors", "t5xxl_fp8.safetensors", "clip_l.safetensors")
WAN_ENCODER = "umt5_xxl_fp8.safetensors"
WAN_MODELS = {noise: f"wan_{noise}_noise_fp8.safetensors" for noise in ("high", "low")}
WAN_LORAS = {noise: f"wan_{noise}_noise_lora.safetensors" for noise in WAN_MODELS}


def _model_loader(pack: bool, file: str, **inputs: str) -> tuple[str, dict[str, Any]]:
    return "W6A8ModelLoader" if pack else "UNETLoader", {"unet_name": file, **inputs}


def _prompt() -> Workflow:
    return {
        "encode": ("CLIPTextEncode", {"clip": ["load encoder", 0], "text": PROMPT}),
        "negative": ("ConditioningZeroOut", {"conditioning": ["encode", 0]}),
    }


def _sampling(model: str, steps: int, latent: str = "latent") -> dict[str, Any]:
    links = {"model": [model, 0], "positive": ["encode", 0], "negative": ["negative", 0], "latent_image": [latent, 0]}
    return links | {"steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}


def _picture(model: str, side: int, steps: int, seed: int) -> Workflow:
    return _prompt() | {
        "latent": ("EmptySD3LatentImage", {"width": side, "height": side}),
        "sample": ("KSampler", _sampling(model, steps) | {"seed": seed}),
        "save": ("SaveLatent", {"samples": ["sample", 0]}),
    }


def flux(pack: bool, small: bool, seed: int, steps: int = 20) -> Workflow:
    model, t5, clip = FLUX_FILES
    loader, first = ("W6A8TextEncoderLoader", "clip_name") if pack else ("DualCLIPLoader", "clip_name1")
    return {
        "load encoder": (loader, {first: clip, "clip_name2": t5, "type": "flux"}),
        "load model": _model_loader(pack, model),
        **_picture("load model", 64 if small else 1024, min(steps, 2) if small else steps, seed),
    }


def wan(pack: bool, small: bool, seed: int, steps: int = 4) -> Workflow:
    """As the official template with its 4-step LoRAs. Both sides keep the stock LoRA loader."""
    size = {"width": 64, "height": 64, "length": 5} if small else {"width": 832, "height": 480, "length": 17}
    workflow: Workflow = _prompt() | {
        "load encoder": ("W6A8TextEncoderLoader" if pack else "CLIPLoader", {"clip_name": WAN_ENCODER, "type": "wan"}),
        "latent": ("EmptyHunyuanLatentVideo", size),
        "save": ("SaveLatent", {"samples": ["sample low", 0]}),
    }
    stages: dict[str, tuple[str, dict[str, Any]]] = {
        "high": ("latent", {"noise_seed": seed, "end_at_step": steps // 2, "return_with_leftover_noise": "enable"}),
        "low": ("sample high", {"add_noise": "disable", "start_at_step": steps // 2}),
    }
    for noise, (latent, stage) in stages.items():
        lora = {"model": [f"load model {noise}", 0], "lora_name": WAN_LORAS[noise]}
        workflow |= {
            f"load model {noise}": _model_loader(pack, WAN_MODELS[noise]),
            f"load LoRA {noise}": ("LoraLoaderModelOnly", lora),
            f"shift {noise}": ("ModelSamplingSD3", {"model": [f"load LoRA {noise}", 0], "shift": 5.0}),
            f"sample {noise}": ("KSamplerAdvanced", _sampling(f"shift {noise}", steps, latent) | stage),
        }
    return workflow


def quantize(file: str) -> Workflow:
    return {
        "load model": _model_loader(True, file, format="w6a8"),
        "show": ("PreviewAny", {"source": ["load model", 0]}),
    }


def one_pass(pack: bool, file: str, small: bool, in_float32: bool = False) -> Workflow:
    """Of a Flux that takes CLIP-L's tokens."""
    workflow = {
        "load encoder": ("CLIPLoader", {"clip_name": FLUX_FILES[2]}),
        "load model": _model_loader(pack, file),
        "compute": ("ModelComputeDtype", {"model": ["load model", 0], "dtype": "fp32"}),
    }
    workflow |= _picture("compute" if in_float32 else "load model", 128 if small else 1024, 1, 0)
    # BF16 holds 1000 times this guidance exactly. At the usual 3.5, its rounding would hide all other error.
    workflow["guidance"] = "FluxGuidance", {"conditioning": ["encode", 0], "guidance": 4.0}
    workflow["sample"][1]["positive"] = ["guidance", 0]
    return workflow
