"""VRAM and RAM over cycles of patching, loading, sampling and unloading a model. Weights are random."""

from __future__ import annotations

import argparse
import gc
from typing import Any

import psutil
import torch

from testbed import comfyui, flux

from .timing import machine, print_table


def _memory(model: Any) -> list[str]:
    """This process's own, in MB."""
    gc.collect()
    vram = torch.cuda.memory_allocated() + model.loaded_size()
    return [f"{size / 1e6:.1f}" for size in (vram, psutil.Process().memory_info().rss)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("placement", choices=["resident", "half", "dynamic"])
    parser.add_argument("--cycles", type=int, default=20)
    arguments = parser.parse_args()
    comfyui.start(dynamic_vram=arguments.placement == "dynamic")
    import comfy.model_management as management

    print(f"{machine()}\n\n{flux.TITLE}, {arguments.placement}\n")
    with torch.inference_mode():
        source = flux.Flux()
        model, lora = source.pack(), source.lora()
        merged = {key: value for key, value in source.lora(seed=1).items() if ".single_blocks.0." in key}
        del source
        rows, outputs = [], []
        for cycle in range(arguments.cycles + 1):  # cycle 0 compiles and tunes
            patched = flux.with_branches(flux.with_stock_lora(model, merged), lora)
            if arguments.placement == "half":
                # As --reserve-vram does: all but half the model, its offload buffers and its activations.
                room = patched.model_size() * 0.7 + patched.memory_required((1, 16, flux.SIDE, flux.SIDE))
                management.EXTRA_RESERVED_VRAM = management.get_free_memory() - room
            outputs.append(flux.sample(patched, 2)[0].sum().item())
            share = patched.loaded_size() / patched.model_size()
            management.unload_all_models()
            management.reset_cast_buffers()
            del patched
            if cycle % 5 == 0 or cycle == 1:
                rows.append([cycle, f"{share:.0%}", *_memory(model), len(set(outputs[1:]))])
        print_table(["After cycle", "Was in VRAM", "VRAM MB", "RAM MB", "Different outputs since cycle 1"], rows)


if __name__ == "__main__":
    main()
