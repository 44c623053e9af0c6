"""Released models at their full size, as shapes with no weights. `comfyui.start()` comes first."""

from __future__ import annotations

import copy
import math
import pkgutil
from collections.abc import Callable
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

# The family, and what the released model has beyond its "real" size.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "SDXL": ("sdxl", {}),
    "Z-Image": ("z_image", {"n_layers": 30}),
    "Chroma": ("chroma", _FLUX_DEPTHS),
    "Flux.1": ("flux1", _FLUX_DEPTHS),
    "Qwen-Image": ("qwen_image", {"num_layers": 60}),
    "Flux.2 dev": ("flux2", {"depth": 8, "depth_single_blocks": 48}),
    "Wan 2.2 5B": ("wan_22", {"dim": 3072, "ffn_dim": 14336, "num_heads": 24, "num_layers": 30}),
    "Wan 14B": ("wan", {"num_layers": 40}),
    "LTX-2 19B": ("ltx_av", {"num_layers": 48}),
}


def _unread(near: torch.device) -> torch.Tensor:
    raise RuntimeError("this source has only shapes")


def source_of(family_name: str, **changes: Any) -> Source:
    """A model of that family at its real widths, in BF16."""
    family = FAMILIES[family_name]
    config = family.config | (family.sizes["real"].config if "real" in family.sizes else {}) | changes
    module = pkgutil.resolve_name(family.module)(**copy.deepcopy(config), **on_meta())
    specs = {name: Spec(tuple(tensor.shape), torch.bfloat16) for name, tensor in module.state_dict().items()}
    return Source(family.title, {name: Entry(spec, _unread) for name, spec in specs.items()})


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
