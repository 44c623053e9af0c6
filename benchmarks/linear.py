"""Time `F.linear` on real layer shapes: BF16, the peers, each of the pack's kernels, and the ceiling."""

from __future__ import annotations

import argparse
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import dispatch, operands
from comfy_w6a8.kernels.log import cause
from comfy_w6a8.kernels.types import Call, DispatchKey, Fusion
from comfy_w6a8.ops import quantize_weight
from comfy_w6a8.ops.tensor import layout
from testbed.metrics import relative_error

from . import peers
from .timing import gpu_times, machine, print_table

# M, N, K
LARGE = {
    "MiniMax-H3 out_proj": (4096, 5376, 7168),
    "Flux linear1": (4608, 21504, 3072),
    "Flux linear2": (4608, 3072, 15360),
    "Flux proj": (4096, 3072, 3072),
    "Wan 14B ffn": (32760, 13824, 5120),
}
OTHER_LARGE = {
    "Qwen-Image mlp in": (6889, 12288, 3072),
    "Qwen-Image mlp out": (6889, 3072, 12288),
    "Z-Image qkv": (4128, 11520, 3840),
    "Z-Image w2": (4128, 3840, 10240),
    "Wan 1.3B ffn in": (32760, 8960, 1536),
    "Wan 1.3B ffn out": (32760, 1536, 8960),
    "MiniMax-H3 fc1": (8192, 28672, 5376),
}
SMALL = {
    "T5-XXL ffn": (512, 10240, 4096),
    "Qwen-Image text mlp": (512, 3072, 12288),
    "Short prompt": (77, 4096, 4096),
    "Z-Image text w1": (77, 10240, 3840),
    "Modulation": (1, 18432, 3072),
    "MiniMax-H3 adaln": (1, 32256, 2688),
    "SDXL, rotation 64": (8192, 5120, 640),
}
SETS = {"large": LARGE, "other": OTHER_LARGE, "small": SMALL}
OURS = "pack"  # whichever kernel the dispatch table chose


def _forced(name: str, x: Tensor, weight: Tensor) -> Tensor:
    with kernels.use_backend(name):
        return functional.linear(x, weight)


def _contestants(weight: Tensor, m: int, wanted: list[str]) -> dict[str, peers.Layer]:
    packed = quantize_weight(weight)
    layers: dict[str, peers.Layer] = {OURS: partial(functional.linear, weight=packed)}
    kind = DispatchKey(weight.device, weight.dtype, packed.params.convrot_groupsize)
    backends = [name for name in dispatch.survey(kind)[0] if name in ("cuda", "triton")]
    names = [name for backend in backends for name in dispatch.route(kind, backend).ranking.kernels]
    layers |= {name: partial(_forced, name, weight=packed) for name in sorted(names) if name.startswith(tuple(wanted))}
    for name, make in (peers.PEERS | {"ceiling": partial(peers.ceiling, m=m)}).items():
        if name.startswith(tuple(wanted)):
            try:
                layers[name] = make(weight)
            except Exception as error:  # a peer that is absent or refuses a shape is a gap in the table
                print(f"{name} left out: {cause(error)}")
    return layers


def measure(shape: tuple[int, int, int], wanted: list[str]) -> dict[str, Any]:
    m, n, k = shape
    weight, x = (torch.randn(n, k, device="cuda") * 0.02).bfloat16(), torch.randn(m, k, device="cuda").bfloat16()
    layers = _contestants(weight, m, wanted)
    expected = x[:256].float() @ weight.float().t()
    errors = {name: relative_error(layer(x)[:256], expected) for name, layer in layers.items() if name != "ceiling"}
    kernels.calls.clear()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    scratch = -layers[OURS](x).nbytes - m * k - held + torch.cuda.max_memory_allocated()
    (chosen,) = kernels.calls
    times = gpu_times({name: partial(layer, x) for name, layer in layers.items()})
    return {"shape": shape, "kernel": chosen, "scratch": scratch, "errors": errors, "ms": times}


def show(results: dict[str, dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in results.values() for name in row["ms"]))
    print_table(
        ["Median ms", "M, N, K", *names, "Chosen"],
        [
            [
                layer,
                str(row["shape"])[1:-1],
                *(f"{row['ms'][n][1]:.4f}" if n in row["ms"] else "" for n in names),
                row["kernel"],
            ]
            for layer, row in results.items()
        ],
    )
    groups = {name: list(shapes) for name, shapes in SETS.items() if name != "small"} | {
        layer: [layer] for layer in SMALL
    }
    ours, others = [n for n in names if n == OURS or "/" in n], [n for n in ("BF16", "kitchen W6A8") if n in names]

    def ratio(layers: list[str], name: str, other: str) -> str:
        pairs = [results[layer]["ms"] for layer in layers]
        if any(name not in ms or other not in ms for ms in pairs):
            return ""
        return f"{statistics.geometric_mean(ms[other][1] / ms[name][1] for ms in pairs):.2f}"

    print_table(
        [f"Speed over {' / '.join(others)}", *ours],
        [
            [group, *(" / ".join(ratio(layers, name, other) for other in others) for name in ours)]
            for group, layers in groups.items()
            if layers[0] in results
        ],
    )
    worst = {n: max(row["errors"].get(n, 0) for row in results.values()) for n in names if n != "ceiling"}
    print("Largest output error:", ", ".join(f"{name} {error:.4f}" for name, error in worst.items()))
    print(f"Most scratch beyond the INT8 activations: {max(r['scratch'] for r in results.values()) / 2**20:.1f} MiB\n")


def format_table() -> None:
    """comfy-kitchen's published comparison of formats, with the pack's rows added."""
    m, n, k = LARGE["MiniMax-H3 out_proj"]
    weight, x = (torch.randn(n, k, device="cuda") * 0.02).bfloat16(), torch.randn(m, k, device="cuda").bfloat16()
    weights = {"kitchen INT8": peers.kitchen_weight(weight, 8), "kitchen W4A8": peers.kitchen_weight(weight, 4)}
    weights |= {f"kitchen W6A8, group {size}": peers.kitchen_weight(weight, 6, size) for size in (16, 32, 64)}
    weights |= {f"pack W6A8, group {size}": quantize_weight(weight, size) for size in (16, 32, 64)}
    weights["pack W5A8, group 16"] = quantize_weight(weight, bits=5)
    times = gpu_times({name: partial(functional.linear, x, stored) for name, stored in weights.items()})
    expected = x.float() @ weight.float().t()
    print_table(
        ["Format", "Bytes per weight", "Weight error", "Output error", "Median ms"],
        [
            [
                name,
                f"{sum(t.nbytes for t in stored.state_dict().values()) / weight.numel():.3f}",
                f"{relative_error(stored.dequantize(), weight):.4f}",
                f"{relative_error(functional.linear(x, stored), expected):.4f}",
                f"{times[name].p50:.3f}",
            ]
            for name, stored in weights.items()
        ],
    )


def _five_over_six(shape: tuple[int, int, int]) -> dict[str, float]:
    """By the name of each CUDA kernel that is made for this shape."""
    m, n, k = shape
    weight, x = (torch.randn(n, k, device="cuda") * 0.02).bfloat16(), torch.randn(m, k, device="cuda").bfloat16()
    five, six = (quantize_weight(weight, bits=bits) for bits in (5, 6))
    layer = operands.layer(x, layout.unwrap(five))
    ranking = dispatch.route(dispatch.key_of(x.device, x.dtype, layer.spec.weight), "cuda").ranking
    ratios = {}
    for name in ranking.order(Call.of(x, [layer], Fusion())):
        if m <= ranking.kernels[name].timed_rows:
            times = gpu_times({"5": partial(_forced, name, x, five), "6": partial(_forced, name, x, six)})
            ratios[name] = times["5"].p50 / times["6"].p50
    return ratios


def five_bit_table() -> None:
    ratios = {layer: _five_over_six(shape) for layer, shape in (LARGE | SMALL).items()}
    names = sorted({name for row in ratios.values() for name in row})
    print_table(
        ["Time of W5A8 over W6A8", *names],
        [[layer, *(f"{row[name]:.3f}" if name in row else "" for name in names)] for layer, row in ratios.items()],
    )


_TABLES = {"formats": format_table, "five": five_bit_table}


@torch.inference_mode()  # as in ComfyUI
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="*", choices=[*SETS, *_TABLES], default=[*SETS, *_TABLES])
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="time only these, beside the pack")
    parser.add_argument("--json", type=Path, help="also write p20, p50 and p80 of every time")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(machine(), end="\n\n")
    shapes = {layer: shape for name in arguments.sets for layer, shape in SETS.get(name, {}).items()}
    results = {}
    for layer, shape in shapes.items():
        results[layer] = measure(shape, arguments.only)
        if arguments.json:
            arguments.json.write_text(json.dumps({"machine": machine(), "layers": results}), encoding="utf-8")
    if results:
        show(results)
    for name, table in _TABLES.items():
        if name in arguments.sets:
            table()


if __name__ == "__main__":
    main()
