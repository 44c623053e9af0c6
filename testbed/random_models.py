"""ComfyUI's real model classes with random weights, as state dicts. `comfyui.start()` comes first."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

FLUX_WIDTH = {"hidden_size": 3072, "num_heads": 24, "depth": 2, "depth_single_blocks": 4, "context_in_dim": 4096}


def randomise(model: nn.Module, dtype: torch.dtype, device: str = "cpu", seed: int = 0) -> dict[str, Tensor]:
    """Weights that keep activations near unit size, on the CPU. `device` is where they are drawn."""
    generator = torch.Generator(device).manual_seed(seed)
    state = {}
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator, device=device)
        if tensor.dim() > 1:
            noise *= (tensor.numel() / len(tensor)) ** -0.5
        else:
            noise = noise * 0.02 + (0 if name.endswith("bias") else 1)
        state[name] = noise.to("cpu", dtype)
    return state


def random_lora(
    weights: dict[str, Tensor], rank: int, share: float, seed: int = 0, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Tensor]:
    """A LoRA file that changes each of `weights`, named as the file names its layer, by `share` of its norm."""
    generator, lora = torch.Generator().manual_seed(seed), {}
    for name, weight in weights.items():
        n, k = weight.shape
        up, down = torch.randn(n, rank, generator=generator), torch.randn(rank, k, generator=generator) * k**-0.5
        size = ((up.T @ up) * (down @ down.T)).sum().sqrt()
        norm = weight[:: max(n // 256, 1)].float().square().mean().sqrt() * (n * k) ** 0.5
        lora[f"{name}.lora_up.weight"] = (up * (2 * share * norm / size)).to(dtype)
        lora[f"{name}.lora_down.weight"] = down.to(dtype)
        lora[f"{name}.alpha"] = torch.tensor(rank / 2)
    return lora


def random_dora(weights: dict[str, Tensor], rank: int, share: float, seed: int = 0) -> dict[str, Tensor]:
    """The same with a magnitude for each row, within about `share` of the row's own."""
    generator, lora = torch.Generator().manual_seed(seed), random_lora(weights, rank, share, seed)
    for name, weight in weights.items():
        norms = torch.linalg.vector_norm(weight, dim=1, keepdim=True, dtype=torch.float32)
        lora[f"{name}.dora_scale"] = norms * (1 + share * torch.randn(norms.shape, generator=generator))
    return lora


def random_lokr(weights: dict[str, Tensor], factor: int, share: float, seed: int = 0) -> dict[str, Tensor]:
    """A LoKr with full factors, the first of them `factor` square."""
    generator, lokr = torch.Generator().manual_seed(seed), {}
    for name, weight in weights.items():
        n, k = weight.shape
        size = share * weight[:: max(n // 256, 1)].float().square().mean().sqrt()
        lokr[f"{name}.lokr_w1"] = torch.randn(factor, factor, generator=generator).bfloat16()
        lokr[f"{name}.lokr_w2"] = (torch.randn(n // factor, k // factor, generator=generator) * size).bfloat16()
    return lokr


ADAPTERS: dict[str, Callable[..., dict[str, Tensor]]] = {"lora": random_lora, "dora": random_dora, "lokr": random_lokr}


def on_meta() -> dict[str, Any]:
    import comfy.ops

    class Operations(comfy.ops.disable_weight_init):
        class Linear(nn.Linear):  # ComfyUI's own has no weight until it is loaded, under dynamic VRAM
            pass

    return {"device": "meta", "operations": Operations}


def flux_module(**changes: Any) -> nn.Module:
    from comfy.ldm.flux.model import Flux

    config = {
        "in_channels": 16, "out_channels": 16, "vec_in_dim": 256, "context_in_dim": 256, "hidden_size": 256,
        "mlp_ratio": 4.0, "num_heads": 2, "depth": 1, "depth_single_blocks": 1, "axes_dim": [16, 56, 56],
        "theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
    }  # fmt: skip
    return Flux(**(config | changes), **on_meta())


def wan_module(**changes: Any) -> nn.Module:
    from comfy.ldm.wan.model import WanModel

    config = {"model_type": "t2v", "dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 1}
    return WanModel(**(config | changes), **on_meta())


def t5_module(config_file: str = "t5_config_xxl.json", **changes: Any) -> nn.Module:
    import comfy.text_encoders.t5

    config = json.loads(Path(comfy.text_encoders.t5.__file__).with_name(config_file).read_bytes())
    return comfy.text_encoders.t5.T5(config | changes, None, **on_meta())


def clip_module() -> nn.Module:
    import comfy.clip_model

    config: dict[str, Any] = {
        "num_hidden_layers": 12,
        "hidden_size": 768,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
    }
    config |= {"hidden_act": "gelu", "max_position_embeddings": 77, "eos_token_id": 49407}
    return comfy.clip_model.CLIPTextModel(config, None, **on_meta())


def flux_inputs(patcher: Any, side: int = 16, tokens: int = 8, seed: int = 1) -> dict[str, Tensor]:
    """Arguments of `patcher.model.apply_model` for a Flux: a latent of side x side and some text tokens."""
    config, generator = patcher.model.model_config.unet_config, torch.Generator().manual_seed(seed)
    shapes = {
        "x": (1, 16, side, side),
        "c_crossattn": (1, tokens, config["context_in_dim"]),
        "y": (1, config["vec_in_dim"]),
    }
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: tensor.to(patcher.load_device) for name, tensor in (inputs | {"t": torch.tensor([0.5])}).items()}
