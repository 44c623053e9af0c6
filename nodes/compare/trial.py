"""One model's outputs, times and memory, with the card to itself."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...ops.reports.comparison import Side
from ..host import compat


class Trial:
    def __init__(self, subject: Any, bar: Any, timed: bool = True) -> None:
        self.subject, self.patcher = subject, compat.patcher_of(subject)
        self.outputs: list[Tensor] = []
        self._bar, self._timed = bar, timed
        self._seconds: list[float] = []
        self._device = self.patcher.load_device
        self._on_gpu = self._device.type == "cuda"
        comfy.model_management.unload_all_models()
        self._held_before = torch.cuda.memory_allocated(self._device) if self._on_gpu else 0

    def _now(self) -> float:
        comfy.model_management.synchronize()
        return time.perf_counter()

    def call(self, work: Callable[[], Tensor]) -> Tensor:
        if self._timed and not self._seconds:
            work()  # loading, compiling and tuning are not what is compared
            if self._on_gpu:
                torch.cuda.reset_peak_memory_stats(self._device)
        began = self._now()
        output = work()
        self._seconds.append(self._now() - began)
        self._bar.update(1)
        comfy.model_management.throw_exception_if_processing_interrupted()
        return output

    def figures(self, name: str) -> Side:
        peak = None
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated(self._device) - self._held_before
            peak += self.patcher.loaded_size() if self.patcher.is_dynamic() else 0  # torch does not see these weights
        return Side(name, statistics.median(self._seconds), peak, self.patcher.model_size())
