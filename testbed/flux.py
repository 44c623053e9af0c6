"""A Flux with random weights in each form that the LoRA and offloading benchmarks compare."""

from __future__ import annotations

import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from comfy_w6a8.ops.planning.options import Options

from . import random_models
from .conversion import converted

ON_GPU = torch.cuda.is_available()
SIDE, TOKENS = (128, 512) if ON_GPU else (32, 16)
TITLE = f"{'Flux.1, 4 double and 8 single blocks' if ON_GPU else 'A small Flux'}, {SIDE} x {SIDE} latent"


class Flux:
    """`comfyui.start()` comes first. Without a GPU the model is tiny."""

    def __init__(self) -> None:
        config = random_models.FLUX_WIDTH | {"depth": 4, "depth_single_blocks": 8} if ON_GPU else {}
        self.device = "cuda" if ON_GPU else "cpu"
        self.state = random_models.randomise(random_models.flux_module(**config), torch.bfloat16, self.device)
        self.packed = converted(self.state)

    def dense(self, dtype: torch.dtype = torch.bfloat16) -> Any:
        import comfy.sd

        return comfy.sd.load_diffusion_model_state_dict(dict(self.state), {"dtype": dtype})

    def stock(self, packed: dict[str, Tensor] | None = None) -> Any:
        import comfy.sd

        return comfy.sd.load_diffusion_model_state_dict(dict(packed or self.packed))

    def pack(self, packed: dict[str, Tensor] | None = None) -> Any:
        return adopted(self.stock(packed))

    def with_budget(self, share: float) -> dict[str, Tensor]:
        """The state dict of a mixed model, of this share of the uniform one's size."""
        size = sum(tensor.nbytes for tensor in self.packed.values())
        return converted(self.state, Options(budget=int(share * size)))

    def lora(self, share: float = 0.05, rank: int = 32, seed: int = 0, kind: str = "lora") -> dict[str, Tensor]:
        """On every Linear of every block. A LoKr's `rank` is its factor."""
        layers = {
            f"diffusion_model.{name.removesuffix('.weight')}": weight
            for name, weight in self.state.items()
            if "_blocks." in name and weight.dim() == 2
        }
        return random_models.ADAPTERS[kind](layers, rank, share, seed)


def adopted(subject: Any) -> Any:
    """What the pack's loaders make of a stock MODEL or CLIP."""
    from comfy_w6a8.nodes.host import compat
    from comfy_w6a8.nodes.loading import model_copy

    model_copy.take_over(compat.patcher_of(subject))
    return subject


def with_branches(model: Any, lora: dict[str, Tensor], strength: float = 1.0) -> Any:
    from comfy_w6a8.nodes.loading.lora_files import load_lora

    return load_lora(model, None, lora, strength, 0)[0]


def with_stock_lora(model: Any, lora: dict[str, Tensor], strength: float = 1.0) -> Any:
    import comfy.sd

    return comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0]


def used_vram() -> int:
    """As the driver sees it, because dynamic VRAM does not allocate through torch."""
    free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
    return total - free


def sample(model: Any, steps: int) -> tuple[Tensor, list[float], int]:
    """Run ComfyUI's Euler sampler. Returns the latent, the ms of each step but the first, and the most VRAM used."""
    import comfy.sample

    ends, used = [], []

    def after_step(*_: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        ends.append(time.perf_counter() * 1e3)
        used.append(used_vram())

    inputs = {name: tensor.cpu() for name, tensor in random_models.flux_inputs(model, SIDE, TOKENS).items()}
    prompt, noise = [[inputs["c_crossattn"], {"pooled_output": inputs["y"]}]], inputs["x"]
    latent = comfy.sample.sample(
        model, noise, steps, 1.0, "euler", "simple", prompt, prompt, noise * 0, callback=after_step, disable_pbar=True
    )
    return latent, [end - start for start, end in pairwise(ends)], max(used)
