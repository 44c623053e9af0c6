"""Step time and VRAM under a VRAM cap, in ComfyUI's sampler: BF16, stock W6A8 and the pack. Weights are random."""

from __future__ import annotations

import argparse
import hashlib
import statistics
from typing import Any

import torch

from comfy_w6a8 import kernels
from comfy_w6a8.kernels.log import cause
from testbed import ballast, comfyui, flux

from .timing import machine, print_table

STEPS = 7


def _row(model: Any) -> list[str]:
    import comfy.model_management

    torch.cuda.empty_cache()
    kernels.calls.clear()
    before = flux.used_vram()
    try:
        latent, times, most = flux.sample(model, STEPS)
        return [
            f"{min(model.loaded_size() / model.model_size(), 1):.0%}",
            f"{statistics.median(times):.1f}",
            f"{(most - before) / 1e9:.2f}",
            str(kernels.calls.total() // STEPS),
            hashlib.sha256(latent.numpy().tobytes()).hexdigest()[:8],
        ]
    except (RuntimeError, TypeError, MemoryError) as error:  # not every contestant can run in every cap
        return ["", cause(error), "", "", ""]
    finally:
        comfy.model_management.unload_all_models()
        comfy.model_management.reset_cast_buffers()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamic", action="store_true", help="use dynamic VRAM")
    parser.add_argument("--caps", type=float, nargs="+", default=[8, 2], metavar="GB", help="VRAM to leave free")
    arguments = parser.parse_args()
    comfyui.start(dynamic_vram=arguments.dynamic)
    print(f"{machine()}\n\n{flux.TITLE}, dynamic VRAM {'on' if arguments.dynamic else 'off'}\n")
    with torch.inference_mode():
        source = flux.Flux()
        dense, stock, pack, lora = source.dense(), source.stock(), source.pack(), source.lora()
        models = {
            "BF16": dense,
            "stock W6A8": stock,
            "pack": pack,
            "BF16, LoRA": flux.with_stock_lora(dense, lora),
            "stock W6A8, LoRA": flux.with_stock_lora(stock, lora),
            "pack, LoRA": flux.with_stock_lora(pack, lora),
        }
        _row(models["pack, LoRA"])  # kernels are compiled and tuned here
        for cap in arguments.caps:
            ballast.leave_free(cap * 1e9)
            print_table(
                [f"Model in {cap:g} GB", "In VRAM", "Step ms", "Peak GB", "Pack's INT8 calls a step", "Output digest"],
                [[name, *_row(model)] for name, model in models.items()],
            )


if __name__ == "__main__":
    main()
