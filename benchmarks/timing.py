"""How the benchmarks take and print times."""

from __future__ import annotations

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

Work = Callable[[], object]


class Time(NamedTuple):
    """Milliseconds."""

    p20: float
    p50: float
    p80: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Time:
        deciles = statistics.quantiles(samples, n=10, method="inclusive")
        return cls(deciles[1], deciles[4], deciles[7])


def machine() -> str:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    packages = [
        d for name in ("torch", "triton", "comfy-kitchen") for d in importlib.metadata.distributions(name=name)
    ][:3]
    return ", ".join([card, *dict.fromkeys(f"{d.name} {d.version}" for d in packages)])


def gpu_times(works: Mapping[str, Work], budget_ms: float = 30, rounds: int = 3) -> dict[str, Time]:
    """Event times with a cold L2. Contestants take turns, so that all meet the same clocks and heat."""
    evictor = torch.empty(256 << 20, dtype=torch.int8, device="cuda")

    def sample(work: Work, count: int) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            evictor.zero_()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    counts = {name: min(max(int(budget_ms / rounds / min(sample(work, 3))), 3), 40) for name, work in works.items()}
    samples: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            time.sleep(0.02)  # or each would inherit the power throttling that the one before caused
            samples[name] += sample(work, counts[name] + 1)[1:]
    return {name: Time.of(values) for name, values in samples.items()}


def wall_time(work: Work, repeats: int = 20, warm_up: int = 3) -> Time:
    samples = []
    for _ in range(warm_up + repeats):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        samples.append((time.perf_counter() - began) * 1e3)
    return Time.of(samples[warm_up:])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for line in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, line)), "|")
    print(flush=True)
