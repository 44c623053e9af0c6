"""Wall time of a text encoder in ComfyUI: BF16, stock ComfyUI on the pack's file, and the pack. Weights are random."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_w6a8 import kernels
from testbed import comfyui, random_models
from testbed.conversion import converted
from testbed.metrics import relative_error

from .timing import Time, machine, print_table, wall_time


def _variants(state: dict[str, Tensor], load: Callable[[dict[str, Tensor]], Any]) -> dict[str, Any]:
    from comfy_w6a8.nodes.host import compat
    from comfy_w6a8.nodes.loading import model_copy

    packed = converted(state)
    ours = load(dict(packed))
    model_copy.take_over(compat.patcher_of(ours))
    return {"BF16": load(dict(state)), "stock W6A8": load(dict(packed)), "pack": ours}


def _host_ms(work: Callable[[], Tensor]) -> float:
    """How long the call takes to return. Where that is the whole wall time, the GPU waits for Python."""
    samples = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        samples.append((time.perf_counter() - began) * 1e3)
        torch.cuda.synchronize()
    return statistics.median(samples)


def _race(title: str, works: dict[str, Callable[[], Tensor]]) -> None:
    outputs = {name: work() for name, work in works.items()}
    kernels.calls.clear()
    works["pack"]()
    print(f"{title}; kernel calls in one pass: {dict(kernels.calls)}\n")
    rounds = [{name: wall_time(work, 6, 1).p50 for name, work in works.items()} for _ in range(5)]
    host = {name: _host_ms(work) for name, work in works.items()}
    times = {name: Time.of([medians[name] for medians in rounds]) for name in works}
    rows = [
        [
            name,
            *(f"{ms:.2f}" for ms in (*wall, host[name])),
            f"{wall.p50 / times['pack'].p50:.2f}",
            f"{relative_error(outputs[name], outputs['BF16']):.4f}",
        ]
        for name, wall in times.items()
    ]
    print_table(["Model", "p20 ms", "p50 ms", "p80 ms", "Host ms", "Over the pack's time", "Output error"], rows)


def t5() -> dict[str, Callable[[], Tensor]]:
    import comfy.sd

    state = random_models.randomise(random_models.t5_module(num_layers=6), torch.bfloat16, "cuda")
    for name in state:
        if name.endswith(".q.weight"):
            state[name] /= 8  # T5 does not scale its attention logits, and starts its queries small instead
    telltale = "encoder.block.{}.layer.1.DenseReluDense.wi_1.weight"  # ComfyUI knows T5-XXL by that of block 23
    state[telltale.format(23)] = state[telltale.format(0)]
    options = {"clip_type": comfy.sd.CLIPType.CHROMA, "model_options": {"t5xxl_model_config": {"num_layers": 6}}}
    load = partial(comfy.sd.load_text_encoder_state_dicts, **options)
    clips = _variants(state, lambda tensors: load([tensors]))
    tokens = {"t5xxl": [[(token, 1.0) for token in range(100, 611)] + [(1, 1.0)]]}
    return {name: partial(clip.encode_from_tokens, tokens) for name, clip in clips.items()}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    comfyui.start()
    print(machine(), end="\n\n")
    with torch.inference_mode():
        _race("T5-XXL width, 6 blocks, 512 tokens", t5())


if __name__ == "__main__":
    main()
