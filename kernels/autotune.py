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

    costs, is_disturbed = {}, False
    for name, turns in samples.items():
        on_device, on_cpu = zip(*turns, strict=True)
        costs[name] = statistics.median(on_device) + cpu_share * min(on_cpu)
        is_disturbed |= _is_scattered(on_device)
    return Times(costs, is_disturbed)


def key_on(device: torch.device, *facts: object) -> str:
    """What results are stored under: this card, this torch, and whatever else they depend on."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"
    return repr((card, torch.__version__, *facts))


class Tuner:
    """What is known of some kernels.

    Only the verdict on a kernel that ran, and undisturbed times, are stored. The next start tries all else again.
    """

    def __init__(self, subject: str, stored_as: str | None) -> None:
        """`subject` names the kernels in warnings. Without `stored_as`, nothing is read or written."""
        self._subject, self._stored_as = subject, stored_as
        stored = json.loads((stored_as and cache.load(stored_as)) or "{}")
        self.verdicts: dict[str, str] = stored.get("verdicts", {})  # why a result is wrong, or "" where it is right
        self.failures: dict[str, str] = {}  # of kernels that raised
        self.costs: Costs = stored.get("costs", {})
        self._timed: list[str] = stored.get("timed", [])
        self._are_costs_lasting = True

    @property
    def rejected(self) -> dict[str, str]:
        return {name: reason for name, reason in self.verdicts.items() if reason} | self.failures

    def unchecked(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.verdicts and name not in self.failures]

    def check(self, comparisons: Mapping[str, Work]) -> None:
        """Each runs the kernel that it is named for, and raises WrongResultError if it differs from the reference."""
        for name, compare in comparisons.items():
            try:
                compare()
                self.verdicts[name] = ""
            except WrongResultError as error:
                self.verdicts[name] = cause(error)
            except Exception as error:  # compilers and drivers raise every type there is
                if devices.is_out_of_memory(error):
                    raise  # which says nothing about the kernel
                self.failures[name] = cause(error)
        self._store()

    def must_time(self, names: Sequence[str]) -> bool:
        """Times compare only within one trial, so a newcomer means timing all again."""
        return not set(names) <= set(self._timed)

    def time(self, names: Sequence[str], measure: Callable[[], dict[str, Times]]) -> None:
        """`measure` times `names` in each class of call. They are sound, so its failure ends no workflow."""
        self._timed, self._are_costs_lasting = list(names), False
        try:
            measured = measure()
        except Exception as error:
            self.warn_untimed(cause(error))
            return

        self.costs = {name: times.costs for name, times in measured.items()}
        if 4 * sum(times.is_disturbed for times in measured.values()) > len(measured):
            warn_once(f"something else used the GPU while {self._subject} were timed, so the next start does it again.")
        else:
            self._are_costs_lasting = True
            self._store()

    def warn_untimed(self, reason: str) -> None:
        warn_once(f"{self._subject} could not be timed ({reason}), so the default ones run until the next start.")

    def _store(self) -> None:
        if self._stored_as:
            times = {"costs": self.costs, "timed": self._timed} if self._are_costs_lasting else {}
            cache.store(self._stored_as, json.dumps({"verdicts": self.verdicts, **times}).encode())
