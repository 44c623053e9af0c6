"""The sizes of common models, and the smallest card that holds each: python -m benchmarks.sizes

They are calculated from the shapes of ComfyUI's own classes. FP8 and Q6_K take 8 and 6.5625 bits a weight in the
layers that the pack quantizes, and 16 elsewhere.
"""

from __future__ import annotations

from comfy_w6a8.ops.planning import card_fit, working_memory
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.reports.card_report import card_size, size_at, smallest_card
from comfy_w6a8.ops.reports.format_comparison import RIVALS
from comfy_w6a8.ops.sources import Source
from testbed import comfyui
from testbed.released_shapes import MODELS

from .timing import print_table

_RIVALS = ("FP8", "GGUF Q6_K")


def _smallest_card(size: int, need: working_memory.Need, fused: bool) -> str:
    memory = smallest_card(size, need, fused).memory
    return card_size(memory) if memory else "-"


def row(title: str, source: Source) -> list[str]:
    plan, need = make_plan(source, Options()), working_memory.estimate(source)
    dense = sum(entry.spec.nbytes for entry in source.tensors.values())
    sizes = {"BF16": dense} | {name: size_at(source, plan, RIVALS[name].bits) for name in _RIVALS}
    sizes["W6A8"] = card_fit.resident_bytes(source, plan)
    cards = [_smallest_card(sizes[name], need, fused=name == "W6A8") for name in ("FP8", "W6A8")]
    return [title, *(f"{size / 1e9:.1f}" for size in sizes.values()), *cards, need.purpose]


def main() -> None:
    comfyui.start()
    rows = [row(title, shapes()) for title, shapes in MODELS.items()]
    print_table(["Model", "BF16, GB", *_RIVALS, "W6A8", "Card for FP8", "Card for W6A8", "With room for"], rows)


if __name__ == "__main__":
    main()
