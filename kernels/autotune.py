"""Check kernels, time the sound ones, and remember both on disk. It serves linear layers, row kernels and attention."""

from __future__ import annotations

import json
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from . import cache, devices, torch_internals
from .log import cause, warn_once
from .types import WrongResultError

_TURNS = 5

Work = Callable[[], object]
Compare = Callable[[str], object]  # runs the kernel of that name, and raises WrongResultError if it is wrong
Costs = dict[str, dict[str, float]]  # by class of call, and then by the kernel's name


class Times(NamedTuple):
    """Of one class of call."""

    costs: dict[str, float]
    is_disturbed: bool


def _is_scattered(samples: Sequence[float]) -> bool:
    """Whether microseconds differ by more than clocks and caches explain."""
    return statistics.median(samples) > 1.5 * min(samples) + 20


def _wall_time(work: Work, device: torch.device) -> tuple[float, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return (time.perf_counter() - began) * 1e6, 0


def _gpu_time(work: Work, device: torch.device) -> tuple[float, float]:
    """Microseconds of the GPU, and of the CPU that launches the work."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        torch_internals.sleep(1_000_000)  # lets the CPU run ahead, so that the events time the GPU alone
        start.record()
        began = time.perf_counter()
        work()
        launching = time.perf_counter() - began
        end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3, launching * 1e6


def race(works: Mapping[str, Work], device: torch.device, cpu_share: float = 0, before: Work = lambda: None) -> Times:
    """Run each by turns. A cost is the median of the device's microseconds, and `cpu_share` of the CPU's least."""
    stopwatch = _gpu_time if device.type == "cuda" else _wall_time
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in works}
    for _ in range(_TURNS):
        for name, work in works.items():
            before()
            samples[name].append(stopwatch(work, device))

    medians, is_disturbed = {}, False
    for name, turns in samples.items():
        on_device, on_cpu = zip(*turns, strict=True)
        medians[name] = statistics.median(on_device) + cpu_share * min(on_cpu)
        is_disturbed |= _is_scattered(on_device)
    return Times(medians, is_disturbed)


def key_on(device: torch.device, *facts: object) -> str:
    """What results are stored under: this card, this torch, and whatever else they depend on."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"
    return repr((card, torch.__version__, *facts))


def rejections(names: Iterable[str], stored_as: str | None, begin: Callable[[], Compare]) -> dict[str, str]:
    """Why each unsound kernel is so. `begin` is called only if a verdict is not on disk.

    A verdict is kept only if the kernel ran. After any other failure, the next start tries again.
    """
    verdicts: dict[str, str] = json.loads((stored_as and cache.load(stored_as)) or "{}")
    failures = {}
    if unchecked := [name for name in names if name not in verdicts]:
        compare = begin()
        for name in unchecked:
            try:
                compare(name)
                verdicts[name] = ""
            except WrongResultError as error:
                verdicts[name] = cause(error)
            except Exception as error:  # compilers and drivers raise every type there is
                if devices.is_out_of_memory(error):
                    raise  # which says nothing about the kernel
                failures[name] = cause(error)
        if stored_as:
            cache.store(stored_as, json.dumps(verdicts).encode())
    return {name: reason for name, reason in verdicts.items() if reason} | failures


def costs(subject: str, stored_as: str, measure: Callable[[], dict[str, Times]]) -> Costs:
    """From disk, or else from `measure`. The kernels are sound, so its failure ends no workflow."""
    if stored := cache.load(stored_as):
        return json.loads(stored)
    try:
        measured = measure()
    except Exception as error:
        warn_once(f"{subject} could not be timed ({cause(error)}), so the default ones run until the next start.")
        return {}

    found = {name: times.costs for name, times in measured.items()}
    if 4 * sum(times.is_disturbed for times in measured.values()) > len(measured):
        warn_once(f"something else used the GPU while {subject} were timed, so the next start times them again.")
    else:
        cache.store(stored_as, json.dumps(found).encode())
    return found
