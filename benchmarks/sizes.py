"""The sizes of common models, and the smallest card that holds each: python -m benchmarks.sizes

They are calculated from the shapes of ComfyUI's own classes. FP8 and Q6_K take 8 and 6.5625 bits a weight in the
layers that the pack quantizes, and 16 elsewhere.
"""

from __future__ import annotations

import copy
import pkgutil
from typing import Any

import torch

from comfy_w6a8.ops.formats import Spec
from comfy_w6a8.ops.planning import card_fit, working_memory
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.reports.card_report import size_at
from comfy_w6a8.ops.reports.format_comparison import RIVALS
from comfy_w6a8.ops.sources import Entry, Source
from testbed import comfyui
from testbed.families import FAMILIES
from testbed.random_models import on_meta

from .timing import print_table

CARDS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 80)  # GiB
_RIVALS = ("FP8", "GGUF Q6_K")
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


def _unread() -> torch.Tensor:
    raise RuntimeError("this source has only shapes")


def source_of(family_name: str, **changes: Any) -> Source:
    """A model of that family at its real widths, in BF16."""
    family = FAMILIES[family_name]
    config = family.config | (family.sizes["real"].config if "real" in family.sizes else {}) | changes
    module = pkgutil.resolve_name(family.module)(**copy.deepcopy(config), **on_meta())
    specs = {name: Spec(tuple(tensor.shape), torch.bfloat16) for name, tensor in module.state_dict().items()}
    return Source(family.title, {name: Entry(spec, _unread) for name, spec in specs.items()})


def _smallest_card(size: int, need: working_memory.Need, fused: bool) -> str:
    return next((f"{card} GB" for card in CARDS if size <= card_fit.Room(card << 30, need).weights(fused)), "-")


def row(title: str, source: Source) -> list[str]:
    plan, need = make_plan(source, Options()), working_memory.estimate(source)
    dense = sum(entry.spec.nbytes for entry in source.tensors.values())
    sizes = {"BF16": dense} | {name: size_at(source, plan, RIVALS[name].bits) for name in _RIVALS}
    sizes["W6A8"] = card_fit.resident_bytes(source, plan)
    cards = [_smallest_card(sizes[name], need, fused=name == "W6A8") for name in ("FP8", "W6A8")]
    return [title, *(f"{size / 1e9:.1f}" for size in sizes.values()), *cards, need.purpose]


def main() -> None:
    comfyui.start()
    rows = [row(title, source_of(family, **changes)) for title, (family, changes) in MODELS.items()]
    print_table(["Model", "BF16, GB", *_RIVALS, "W6A8", "Card for FP8", "Card for W6A8", "With room for"], rows)


if __name__ == "__main__":
    main()
