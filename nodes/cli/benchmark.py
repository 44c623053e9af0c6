"""`--benchmark`: check the kernels on this card and time them.

It needs no model and no ComfyUI, and sends nothing anywhere.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ...kernels import Packed, devices, dispatch, linear, ranking, selftest
from ...kernels.log import cause
from ...kernels.types import DispatchKey, UnavailableError
from .. import patch_switches
from . import doctor
from .benchmark_report import Benchmark, Check, Timing, markdown
from .benchmark_work import Block, Linear, dense_linear, fp8_linear, kitchen_linear, packed_weight

NEEDED_BYTES = 3 << 30  # of VRAM

_FORMATS = {"W6A8": 6, "INT8": 8, "W5A8": 5, "W4A8": 4}
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "FP16"}
_PACK = "Pack W6A8"
_OTHERS = "Other kernels"
_EVICTOR_BYTES = 256 << 20  # more than any card's cache
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_PER_ROW = 3, 25, 3.0

Work = Callable[[], Tensor]
Progress = Callable[[int, int], object]
Found = TypeVar("Found")


class _Shape(NamedTuple):
    title: str
    tokens: int
    k: int
    n: int | None = None  # None: a whole block of width k


_REAL_SHAPES = (
    _Shape("Flux q, k and v", 4096, 3072, 9216),
    _Shape("Flux feed-forward", 4096, 12288, 3072),
    _Shape("Wan 14B feed-forward", 8192, 5120, 13824),
    _Shape("SDXL attention", 2048, 1280, 1280),
    _Shape("T5-XXL feed-forward", 256, 4096, 10240),
    _Shape("Flux modulation", 1, 3072, 18432),
    _Shape("One block, with attention", 2560, 3072),
)
_CPU_SHAPES = (
    _Shape("Small layer", 64, 512, 512),
    _Shape("Small modulation", 1, 512, 1536),
    _Shape("One small block, with attention", 64, 256),
)


class _Rival(NamedTuple):
    make: Callable[[DispatchKey, Packed], Linear]
    bits: int = 6  # of the weight that it is made from


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _check_linears(title: str, key: DispatchKey) -> Check:
    """No stored verdict is read or changed."""
    backends, _ = dispatch.survey(key)
    kernels = {name: kernel for backend in backends.values() for name, kernel in backend.linear_kernels(key).items()}
    failed = ranking.rejections(kernels, key, None)
    return Check(title, [name for name in kernels if name != "eager" and name not in failed], failed)


def _check_operations(title: str, key: DispatchKey) -> Check:
    passed, failed = [], {}
    for name, backend in dispatch.survey(key)[0].items():
        for operation, check in selftest.OPERATIONS.items():
            if name != "eager" and (function := backend.operations.get(operation)):
                try:
                    check(function, key._replace(dtype=torch.float32) if operation == "fit_groups" else key)
                    passed.append(f"{name} {operation}")
                except Exception as error:  # compilers and drivers raise every type there is
                    if devices.is_out_of_memory(error):
                        raise  # which says nothing about the kernel
                    failed[f"{name} {operation}"] = cause(error)
    return Check(title, passed, failed)


def _time_once(work: Work, device: torch.device, evictor: Tensor | None) -> float:
    """Milliseconds. In a model, other layers push a weight out of the cache between two of its calls."""
    if evictor is None:
        began = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - began) * 1e3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    evictor.zero_()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def _median_times(works: Mapping[str, Work], device: torch.device) -> dict[str, float]:
    """They take turns, so that all meet the same clocks and heat."""
    evictor = torch.empty(_EVICTOR_BYTES, dtype=torch.uint8, device=device) if device.type == "cuda" else None
    samples: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.perf_counter() + _SECONDS_PER_ROW
    for done in range(_MOST_ROUNDS):
        if done >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, work in works.items():
            samples[name].append(_time_once(work, device, evictor))
    return {name: statistics.median(times) for name, times in samples.items()}


class _Table:
    """The times. A format that cannot run gets no figure, and a line in `missing` that says why."""

    def __init__(self, key: DispatchKey) -> None:
        self.key, self.dense = key, _DTYPE_NAMES[key.dtype]
        self.rivals = {
            self.dense: _Rival(dense_linear),
            "FP8": _Rival(fp8_linear),
            "Kitchen W6A8": _Rival(kitchen_linear),
            "Kitchen INT8": _Rival(kitchen_linear, bits=8),
        }
        self.missing: dict[str, str] = {}

    def _work(self, name: str, shape: _Shape, block: Block, tally: Counter[str]) -> Work:
        key = self.key if name == _PACK else self.key._replace(bits=self.rivals[name].bits)
        if name != _PACK and self.rivals[name].make is kitchen_linear:
            for reason in dispatch.survey(key, "kitchen")[1].values():
                raise UnavailableError(reason)
        sizes = Block.layer_shapes(shape.k) if shape.n is None else [(shape.n, shape.k)]
        weights = [packed_weight(key, n, k) for n, k in sizes]
        if name == _PACK and shape.n is None:
            return partial(block.fused, weights, tally)
        if name == _PACK:
            return partial(linear, block.x, weights[0], tally=tally)
        layers = [self.rivals[name].make(key, weight) for weight in weights]
        return partial(block.plain, layers) if shape.n is None else partial(layers[0], block.x)

    def row(self, shape: _Shape) -> Timing:
        block, tally = Block.random(self.key, shape.tokens, shape.k), Counter[str]()
        works, results = {}, {}
        for name in (_PACK, *self.rivals):  # the pack's first call may time its kernels, so it goes while VRAM is free
            try:
                work = self._work(name, shape, block, tally)
                results[name] = (work()[:, :64] - (block.x[:, :64] if shape.n is None else 0)).float().cpu()
                works[name] = work
            except Exception as error:  # the others are still worth reporting
                if devices.is_out_of_memory(error):
                    raise
                self.missing.setdefault(name, cause(error))

        times = _median_times(works, self.key.device)
        speed_up = difference = None
        if _PACK in times and self.dense in times:
            speed_up = times[self.dense] / times[_PACK]
            share = float((results[_PACK] - results[self.dense]).norm() / results[self.dense].norm())
            difference = share if math.isfinite(share) else None  # JSON has no NaN
        return Timing(shape.title, shape.tokens, shape.k, shape.n or shape.k, times, speed_up, difference, list(tally))


def _machine(key: DispatchKey) -> Iterator[str]:
    yield doctor.card(key.device)
    yield from doctor.versions()
    yield from (f"Backend {name}: unavailable: {why}" for name, why in dispatch.survey(key)[1].items())
    for name in patch_switches.PATCHES:
        if why := patch_switches.why_off(name):
            yield f"Patch {name}: off, because {why}"
    if forced := dispatch.forced():
        yield f"COMFY_W6A8_BACKEND: {forced}"


def start(device: torch.device, progress: Progress = lambda done, total: None) -> Benchmark:
    """`progress` is told before each step how many are done, and of how many. It may raise to stop."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    key = DispatchKey(device, doctor.usual_dtype(device))
    keys = {f"{name} layers": key._replace(bits=bits) for name, bits in _FORMATS.items()}
    checks = {title: partial(_check_linears, title, own) for title, own in keys.items()}
    checks[_OTHERS] = partial(_check_operations, _OTHERS, key)

    table = _Table(key)
    rows = {shape.title: partial(table.row, shape) for shape in (_CPU_SHAPES if device.type == "cpu" else _REAL_SHAPES)}
    done = iter(range(total := len(checks) + len(rows)))
    left_out: list[str] = []

    def measured(steps: Mapping[str, Callable[[], Found]]) -> Iterator[Found]:
        for title, step in steps.items():
            progress(next(done), total)
            try:
                with torch.inference_mode(), _on(device):
                    found = step()
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise
                left_out.append(title)
            else:
                yield found

    machine = list(_machine(key))
    free = devices.free_memory(device) if device.type == "cuda" else NEEDED_BYTES
    return Benchmark(
        machine=machine,
        scarce_vram=free if free < NEEDED_BYTES else None,
        dense=table.dense,
        formats=[*table.rivals, _PACK],
        checks=measured(checks),
        rows=measured(rows),
        missing=table.missing,
        left_out=left_out,
    )


def lines(device: torch.device, progress: Progress = lambda done, total: None) -> Iterator[str]:
    return markdown(start(device, progress))
