"""What fusing leaves to torch in each family's blocks, and the CPU time of a block. It needs no GPU.

    python -m benchmarks.leftover [--families krea2 ...] [--operations]

The small models run with the pack's kernels and attention replaced by allocations. What is counted is the rest: the
operations that move memory, and their bytes. The time is that of Python, which a GPU must outlast to stay busy.
"""

from __future__ import annotations

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from testbed import comfyui

# isort: split
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfy_w6a8.kernels import dispatch
from comfy_w6a8.nodes.patch_switches import SWITCH
from comfy_w6a8.ops.planning.options import Options
from testbed.conversion import converted
from testbed.families import FAMILIES, Family
from testbed.other_models import ALL_MODELS

WAYS = {"unfused": "fused_blocks", "traced": "written_blocks", "default": ""}  # by the patch that is off
_ROUNDS = 20


@dataclass(frozen=True)
class Leftover:
    """Of all blocks in one pass."""

    operations: Counter[str]  # bytes by name
    launches: int  # of torch's kernels and the pack's
    seconds: float


class _Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()
        self.launches = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given, made = ([t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in ((args, kwargs), result))
        memories = {tensor.untyped_storage().data_ptr() for tensor in given if type(tensor) is Tensor}
        is_new = any(tensor.untyped_storage().data_ptr() not in memories for tensor in made if type(tensor) is Tensor)
        if "empty" not in function.__name__ and (is_new or function._schema.is_mutable):
            self.bytes[function.__name__] += sum(tensor.nbytes for tensor in (*given, *made))
            self.launches += 1
        return result


def _attention(own: Any, q: Tensor, k: Any, v: Any, heads: int, *args: Any, **options: Any) -> Tensor:
    is_merged = options.get("skip_reshape") and not options.get("skip_output_reshape")
    return q.new_empty((len(q), q.shape[2], heads * q.shape[3]) if is_merged else q.shape)


@contextmanager
def _without_kernels(traffic: _Traffic) -> Iterator[None]:
    def linear(x: Tensor, layers: Any, fusion: Any, tallies: Any) -> Tensor:
        traffic.launches += 1 + len(layers)
        width = sum(layer.spec.weight.n for layer in layers)
        return fusion.residual if fusion.in_place else x.new_empty(*x.shape[:-1], width)

    def row_kernel(operation: str, key: Any, first: Any, *others: Any) -> Any:
        traffic.launches += 1
        parts = [heads.source for heads in (first, *others[:2]) if heads] if operation == "qk_rope" else [first]
        traffic.bytes[operation] += (3 if operation == "norm_residual" else 2) * sum(part.nbytes for part in parts)
        return first

    with patch.object(dispatch, "linear", linear), patch.object(dispatch, "run", row_kernel):
        yield


def measure(family: Family, state: dict[str, Tensor], patch_off: str) -> Leftover:
    import comfy.model_management

    from comfy_w6a8.nodes.loading.model_copy import take_over
    from comfy_w6a8.nodes.patches.fused_blocks import trial
    from comfy_w6a8.nodes.patches.fused_blocks.finding import blocks_of
    from comfy_w6a8.nodes.patches.tracing import worth

    with patch.dict(os.environ, {SWITCH: patch_off}):
        take_over(model := family.load(state, dtype=torch.bfloat16))
    comfy.model_management.load_models_gpu([model], force_full_load=True)

    calls: list[Callable[[], Any]] = []
    hooks = [
        block.register_forward_pre_hook(lambda b, a, k: calls.append(lambda: b(*a, **k)), with_kwargs=True)
        for block in blocks_of(model.model)
    ]
    traffic = _Traffic()
    with (
        _without_kernels(traffic),
        patch.object(trial, "objection", return_value=""),
        patch.object(worth, "LEAST_SECONDS", 0),  # or a GPU would not trace blocks this small
    ):
        options = {"optimized_attention_override": _attention}
        for _ in range(2):  # the first pass is for the trials and the tracer's hints
            calls.clear()
            model.model.apply_model(**family.inputs(model), transformer_options=options)
        for hook in hooks:
            hook.remove()

        def seconds() -> float:
            began = time.process_time()
            for call in calls:
                call()
            return time.process_time() - began

        least = min(seconds() for _ in range(_ROUNDS))
        traffic.bytes, traffic.launches = Counter(), 0
        with traffic:
            seconds()
    return Leftover(traffic.bytes, traffic.launches, least / max(len(calls), 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=ALL_MODELS, default=list(FAMILIES))
    parser.add_argument("--operations", action="store_true", help="list what tracing leaves, by its share of the bytes")
    flags = parser.parse_args()
    comfyui.start()

    print("| Family | Bytes left: traced, default | Launches: traced, default | CPU us: unfused, traced, default |")
    print("|---|---|---|---|")
    for name in flags.families:
        family = ALL_MODELS[name]
        state = converted(family.state(), Options(format="int8"))
        with torch.inference_mode():
            unfused, *fused = (measure(family, state, off) for off in WAYS.values())
        shares = ", ".join(f"{way.operations.total() / unfused.operations.total():.0%}" for way in fused)
        launches = ", ".join(f"{way.launches / unfused.launches:.0%}" for way in fused)
        times = ", ".join(f"{way.seconds * 1e6:.0f}" for way in (unfused, *fused))
        print(f"| {family.title} | {shares} | {launches} | {times} |", flush=True)
        for operation, size in fused[0].operations.most_common() if flags.operations else ():
            print(f"    {size / unfused.operations.total():4.0%} {operation}")


if __name__ == "__main__":
    main()
