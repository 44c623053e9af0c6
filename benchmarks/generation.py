"""Tokens a second of ComfyUI's text generation on a Qwen3-4B of random weights, stock and with the pack."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch

from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source
from testbed import comfyui, random_encoders

from .timing import machine, print_table

_WARM_UP_TOKENS = 3


def _contestants(encoder: random_encoders.Encoder) -> dict[str, Callable[[], Any]]:
    from comfy_w6a8.nodes.host import compat
    from comfy_w6a8.nodes.loading import model_copy

    def stock(target: str) -> Any:
        source = Source("random weights", {name: Entry.of(tensor) for name, tensor in encoder.state.items()})
        options = Options(effort="fast", format=target)
        return encoder.load(compat.relabel(dict(Conversion(source, make_plan(source, options), options).tensors())))

    def pack(weight_only: bool) -> Any:
        model_copy.take_over((clip := stock("w6a8")).patcher, weight_only)
        return clip

    return {
        "Stock, BF16": encoder.load,
        "This pack, W6A8": lambda: pack(False),
        "Stock, INT8": lambda: stock("int8"),
        "Stock, W6A8": lambda: stock("w6a8"),
        "This pack, W6A8 with weight_only": lambda: pack(True),
    }


def _tokens_a_second(clip: Any, count: int) -> float:
    """Each token is read back from the GPU as it is made, so the clock needs no further wait."""
    tokens = clip.tokenize("Describe a lighthouse on a rocky coast at dusk.")
    clip.generate(tokens, do_sample=False, max_length=_WARM_UP_TOKENS)
    began = time.perf_counter()
    made = clip.generate(tokens, do_sample=False, max_length=count)
    return len(made) / (time.perf_counter() - began)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--small", action="store_true", help="a model of width 64, for a CPU")
    arguments = parser.parse_args(argv)
    comfyui.start()
    import comfy.model_management

    print(f"{machine()}; {arguments.tokens} tokens after a short prompt, with the weights in VRAM\n")
    with torch.inference_mode():
        config = random_encoders.SMALL_QWEN3 if arguments.small else {}
        encoder, rows = random_encoders.qwen3_4b("cuda" if torch.cuda.is_available() else "cpu", **config), []
        for name, load in _contestants(encoder).items():
            clip = load()
            rows.append(
                [name, f"{clip.patcher.model_size() / 1e9:.2f}", f"{_tokens_a_second(clip, arguments.tokens):.1f}"]
            )
            print(*rows[-1], flush=True)
            comfy.model_management.unload_all_models()
    print_table(["Encoder", "GB", "Tokens a second"], rows)


if __name__ == "__main__":
    main()
