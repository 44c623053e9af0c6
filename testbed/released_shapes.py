"""Released models at their full size, as shapes with no weights. `comfyui.start()` comes first."""

from __future__ import annotations

import copy
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from comfy_w6a8.ops.formats import Entry, Spec
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source

from .families import FAMILIES
from .random_models import on_meta, t5_module

_TOWERS = ("vision_model.", "audio_model.", "audio_projector.", "multi_modal_projector.")
_FLUX_DEPTHS = {"depth": 19, "depth_single_blocks": 38}
_LTX_2_3 = {
    "cross_attention_adaln": True, "apply_gated_attention": True, "caption_proj_before_connector": True,
    "caption_projection_first_linear": False, "connector_num_layers": 8, "connector_num_attention_heads": 32,
    "connector_apply_gated_attention": True, "audio_connector_attention_head_dim": 64,
}  # fmt: skip
_MINIMAX_H3 = {"num_layers": 50, "token_refiner_num_layers": 2}
ANIMA = {
    "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16, "out_channels": 16, "patch_spatial": 2,
    "patch_temporal": 1, "model_channels": 2048, "num_heads": 16, "num_blocks": 28, "crossattn_emb_channels": 1024,
    "pos_emb_cls": "rope3d", "use_adaln_lora": True, "adaln_lora_dim": 256, "rope_enable_fps_modulation": False,
}  # fmt: skip


def _unread(near: torch.device) -> torch.Tensor:
    raise RuntimeError("this source has only shapes")


def _of_shapes(title: str, shapes: Mapping[str, Sequence[int]]) -> Source:
    return Source(title, {name: Entry(Spec(tuple(shape), torch.bfloat16), _unread) for name, shape in shapes.items()})


def _of_class(path: str, **config: Any) -> Source:
    module = pkgutil.resolve_name(path)(**copy.deepcopy(config), **on_meta())
    return _of_shapes(path, {name: tensor.shape for name, tensor in module.state_dict().items()})


def source_of(family_name: str, **changes: Any) -> Source:
    """A model of that family at its real widths, in BF16."""
    family = FAMILIES[family_name]
    config = family.config | (family.sizes["real"].config if "real" in family.sizes else {}) | changes
    return replace(_of_class(family.module, **config), name=family.title)


def _qwen_image_2_1() -> Source:
    """ComfyUI 0.33 lacks it. These are the shapes that its class has in 0.42."""
    width, square = 4096, (4096, 4096)
    time = "time_text_embed.timestep_embedder"
    shapes = {
        f"{time}.linear_1": (width, 256), f"{time}.linear_2": square, "modulation.1": (4 * width, width),
        "txt_in.text_norm": (width,), "txt_in.in_layer": square, "txt_in.out_layer": square, "img_in": (width, 64),
        "norm_out.linear": square, "proj_out": (64, width),
    }  # fmt: skip
    block = {f"attn.to_{name}": square for name in ("q", "k", "v", "out.0")} | {
        "attn.norm_q": (128,), "attn.norm_k": (128,),
        "img_mlp.gate_up": (6 * width, width), "img_mlp.out": (width, 3 * width),
    }  # fmt: skip
    shapes |= {f"transformer_blocks.{index}.{name}": shape for index in range(32) for name, shape in block.items()}
    return _of_shapes("Qwen-Image 2.1", {f"{layer}.weight": shape for layer, shape in shapes.items()})


# Video models, then picture models, each from the largest.
MODELS: dict[str, Callable[[], Source]] = {
    "MiniMax-H3": partial(source_of, "minimax_h3", **_MINIMAX_H3),
    "MiniMax-H3, pruned": partial(source_of, "minimax_h3", **_MINIMAX_H3, adaln_curve_grid=1025, time_embed_dim=8),
    "LTX-2.3 22B": partial(source_of, "ltx_av", num_layers=48, **_LTX_2_3),
    "LTX-2 19B": partial(source_of, "ltx_av", num_layers=48),
    "Wan 14B": partial(source_of, "wan", num_layers=40),
    "Wan 2.2 5B": partial(source_of, "wan_22", dim=3072, ffn_dim=14336, num_heads=24, num_layers=30),
    "Flux.2 dev": partial(source_of, "flux2", depth=8, depth_single_blocks=48),
    "Qwen-Image": partial(source_of, "qwen_image", num_layers=60),
    "Krea 2": partial(_of_class, "comfy.ldm.krea2.model:SingleStreamDiT"),
    "Flux.1": partial(source_of, "flux1", **_FLUX_DEPTHS),
    "Ideogram 4": partial(_of_class, "comfy.ldm.ideogram4.model:Ideogram4Transformer2DModel"),
    "Chroma": partial(source_of, "chroma", **_FLUX_DEPTHS),
    "Qwen-Image 2.1": _qwen_image_2_1,
    "Z-Image": partial(source_of, "z_image", n_layers=30),
    "SDXL": partial(source_of, "sdxl"),
    "Anima": partial(_of_class, "comfy.ldm.anima.model:Anima", **ANIMA),
}


def _gpt_oss() -> nn.Module:
    import comfy.ops
    from comfy.text_encoders import gpt_oss

    def bank(num_experts: int, in_features: int, out_features: int, **rest: Any) -> nn.Module:
        shapes = {"weight": (num_experts, out_features, in_features), "bias": (num_experts, out_features)}
        return nn.ParameterDict({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})

    # ComfyUI's own bank has no weight until it is loaded.
    operations = type("Operations", (comfy.ops.disable_weight_init,), {"MoEExperts": staticmethod(bank)})
    return gpt_oss.GptOssModel(gpt_oss.GptOss20BConfig(), device="meta", ops=operations)


def encoders() -> dict[str, Callable[[], nn.Module]]:
    from comfy.text_encoders import gemma4, llama

    return {
        "UMT5-XXL": lambda: t5_module("umt5_config_xxl.json"),
        "Qwen3-8B": lambda: llama.Qwen3_8B({}, None, **on_meta()),
        "Gemma 3 12B": lambda: llama.Gemma3_12B({}, None, **on_meta()),
        "Gemma 4 E4B": lambda: gemma4.Gemma4_E4B({}, None, **on_meta()),
        "gpt-oss": _gpt_oss,
    }


def _q6_k_bytes(name: str, tensor: Tensor) -> float:
    """As llama.cpp writes it: towers in 16 bits, and Q8_0 where 256 does not divide a row."""
    if tensor.dim() < 2 or name.startswith(_TOWERS) or not name.endswith(".weight"):
        return 2 * tensor.numel()
    return tensor.numel() * (8.5 if tensor.shape[-1] % 256 else 6.5625) / 8


def encoder_sizes(module: nn.Module) -> tuple[int, int, int]:
    """In BF16, as the pack's file, and in Q6_K."""
    state = {name: torch.empty(t.shape, dtype=torch.bfloat16, device="meta") for name, t in module.state_dict().items()}
    source = Source("shapes", {name: Entry.of(tensor) for name, tensor in state.items()})
    dense, q6_k = sum(tensor.nbytes for tensor in state.values()), sum(map(_q6_k_bytes, state, state.values()))
    return dense, make_plan(source, Options()).file_size(source), math.ceil(q6_k)
