"""The pack's quantizer against comfy-kitchen's: weight error on real weights, and speed."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from comfy_kitchen.tensor import QuantizedTensor
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor

from comfy_w6a8.kernels.types import SEARCHED_BITS
from comfy_w6a8.ops import quantize_weight
from testbed.metrics import relative_error

from .timing import machine, print_table, wall_time

QUANTIZERS: dict[str, Callable[..., QuantizedTensor]] = {
    "kitchen": partial(QuantizedTensor.from_float, layout_cls="AsymW4A8Int8Layout"),
    "fast": partial(quantize_weight, effort="fast"),
    "best": partial(quantize_weight, effort="best"),
}


def _block_weights(repository: str) -> list[Tensor]:
    state = load_file(hf_hub_download(repository, "model.safetensors"))
    return [
        w for name, w in state.items() if name.startswith("encoder.block.") and w.dim() == 2 and min(w.shape) >= 256
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", action="store_true", help="a Gaussian 5376 x 7168 BF16 matrix, with no download")
    parser.add_argument("--group-size", type=int, default=16)
    parser.add_argument("--bits", type=int, choices=SEARCHED_BITS, default=6)
    parser.add_argument("--rows", type=int, help="take only the first rows of each matrix")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    weights = [torch.randn(5376, 7168).bfloat16()] if arguments.random else _block_weights("google/flan-t5-base")
    weights = [weight[: arguments.rows].to(device) for weight in weights]
    results = {}
    for name, quantizer in QUANTIZERS.items():
        quantize = partial(quantizer, group_size=arguments.group_size, bits=arguments.bits)
        error = statistics.mean(relative_error(quantize(w).float().dequantize(), w) for w in weights)
        seconds = sum(wall_time(partial(quantize, w), 3, 0).p50 for w in weights[:7]) / 1e3
        results[name] = error, sum(w.numel() for w in weights[:7]) / seconds
    print(f"{machine()}; {len(weights)} matrices\n")
    base_error, base_rate = results["kitchen"]
    print_table(
        ["Quantizer", "Weight error", "Against kitchen", "M weights/s", "Against kitchen"],
        [
            [n, f"{e:.5f}", f"{e / base_error:.3f}", f"{r / 1e6:.1f}", f"{r / base_rate:.2f}x"]
            for n, (e, r) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
