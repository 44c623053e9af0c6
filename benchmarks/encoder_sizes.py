"""The size of five text encoders, planned from the shapes of ComfyUI's classes, beside GGUF Q6_K."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Entry, Source
from testbed import comfyui, random_models

from .timing import print_table

_TOWERS = ("vision_model.", "audio_model.", "audio_projector.", "multi_modal_projector.")


def _gpt_oss() -> nn.Module:
    import comfy.ops
    from comfy.text_encoders import gpt_oss

    def bank(num_experts: int, in_features: int, out_features: int, **rest: Any) -> nn.Module:
        shapes = {"weight": (num_experts, out_features, in_features), "bias": (num_experts, out_features)}
        return nn.ParameterDict({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})

    # ComfyUI's own bank has no weight until it is loaded.
    operations = type("Operations", (comfy.ops.disable_weight_init,), {"MoEExperts": staticmethod(bank)})
    return gpt_oss.GptOssModel(gpt_oss.GptOss20BConfig(), device="meta", ops=operations)


def models() -> dict[str, Callable[[], nn.Module]]:
    from comfy.text_encoders import gemma4, llama

    return {
        "UMT5-XXL": lambda: random_models.t5_module("umt5_config_xxl.json"),
        "Qwen3-8B": lambda: llama.Qwen3_8B({}, None, **random_models.on_meta()),
        "Gemma 3 12B": lambda: llama.Gemma3_12B({}, None, **random_models.on_meta()),
        "Gemma 4 E4B": lambda: gemma4.Gemma4_E4B({}, None, **random_models.on_meta()),
        "gpt-oss": _gpt_oss,
    }


def _q6_k_bytes(name: str, tensor: Tensor) -> float:
    """As llama.cpp writes it: towers in 16 bits, and Q8_0 where 256 does not divide a row."""
    if tensor.dim() < 2 or name.startswith(_TOWERS) or not name.endswith(".weight"):
        return 2 * tensor.numel()
    return tensor.numel() * (8.5 if tensor.shape[-1] % 256 else 6.5625) / 8


def sizes(module: nn.Module) -> tuple[int, int, int]:
    """In BF16, as the pack's file, and in Q6_K."""
    state = {name: torch.empty(t.shape, dtype=torch.bfloat16, device="meta") for name, t in module.state_dict().items()}
    source = Source("shapes", {name: Entry.of(tensor) for name, tensor in state.items()})
    dense, q6_k = sum(tensor.nbytes for tensor in state.values()), sum(map(_q6_k_bytes, state, state.values()))
    return dense, make_plan(source, Options()).file_size(source), math.ceil(q6_k)


def main() -> None:
    comfyui.start()
    rows = []
    for name, build in models().items():
        dense, packed, q6_k = sizes(build())
        rows.append([name, *(f"{size / 1e9:.2f}" for size in (dense, packed, q6_k)), f"{packed / q6_k:.3f}"])
    print_table(["Model", "BF16, GB", "This pack", "GGUF Q6_K", "Against Q6_K"], rows)


if __name__ == "__main__":
    main()
