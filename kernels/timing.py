"""Time linear kernels on a made-up layer."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from . import operands, selftest, torch_internals
from .backend import Kernel
from .types import Call, DispatchKey, Fusion

EXTRA_PASS = "extra pass"  # the cost of one fusion that a kernel leaves to torch
_REPEATS = 5


class Times(NamedTuple):
    costs: dict[str, float]  # by kernel name
    is_disturbed: bool


def is_scattered(samples: list[float]) -> bool:
    """Whether microseconds differ by more than clocks and caches explain."""
    return statistics.median(samples) > 1.5 * min(samples) + 20


def time_linear(kernels: dict[str, Kernel], key: DispatchKey, call: Call) -> Times:
    """The costs are in microseconds."""
    x = selftest.normal(key, *call.shape)
    layers = [operands.layer(x, selftest.random_weight(key, call.n, call.k))]
    works: dict[str, Callable[[], object]] = {
        name: partial(kernel.bind(call), x, layers, Fusion()) for name, kernel in kernels.items()
    }
    works[EXTRA_PASS] = partial(functional.silu, x)

    # In a model, other layers push this weight out of the cache between two calls.
    evictor = x.new_empty(torch.cuda.get_device_properties(key.device).L2_cache_size, dtype=torch.uint8)
    host = dict.fromkeys(works, math.inf)
    samples: dict[str, list[float]] = {name: [] for name in works}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(_REPEATS):
        for name, work in works.items():
            evictor.zero_()
            torch_internals.sleep(1_000_000)  # lets the host run ahead, so that the events time the GPU alone
            start.record()
            began = time.perf_counter()
            work()
            host[name] = min(host[name], time.perf_counter() - began)
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3)

    # Host time mostly hides behind earlier GPU work, so it counts for a quarter.
    costs = {name: statistics.median(times) + host[name] * 1e6 / 4 for name, times in samples.items()}
    return Times(costs, any(map(is_scattered, samples.values())))
