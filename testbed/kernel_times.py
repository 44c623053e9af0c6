"""Where a pass spends its time, from torch.profiler's kernel names."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# The first pattern that a name matches gives its part.
_PARTS = {
    "gemm": r"^(gemm_wgmma|gemm_mma|dequant_gemm|fused(_wgmma)?$|gemv(?![a-z\d])|(portable|tma)_kernel)",
    "prepare": r"^prepare",
    "attention": r"flash|fmha|sdpa|attn|attention|sage|qk_int|quant_(qk?|k|v)_|k_anchor|reduce_v_",
    "rest": r"conv|fprop|cudnn",  # convolutions have "gemm" in their names too
    "dense": r"nvjet|gemm|gemv|cublas|splitk|^aten::(add)?mm$",
}
PARTS = tuple(_PARTS)


class KernelTime(NamedTuple):
    name: str
    part: str
    ms: float
    launches: int


def part_of(kernel: str) -> str:
    return next((part for part, pattern in _PARTS.items() if re.search(pattern, kernel, re.IGNORECASE)), "rest")


def kernel_times(work: Callable[[], object]) -> tuple[list[KernelTime], float]:
    """Of one call, the largest first, and its wall ms. Without a GPU, torch's operators stand in for kernels."""
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        began = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        wall_ms = (time.perf_counter() - began) * 1e3

    microseconds: defaultdict[str, list[float]] = defaultdict(list)
    busy_until = 0.0
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if not on_gpu:
            microseconds[event.name].append(event.self_cpu_time_total)
        elif event.device_type == DeviceType.CUDA:  # under PDL, a kernel starts early and waits for the one before it
            start, end = max(event.time_range.start, busy_until), max(event.time_range.end, busy_until)
            microseconds[event.name].append(end - start)
            busy_until = end

    times = [KernelTime(name, part_of(name), sum(each) / 1e3, len(each)) for name, each in microseconds.items()]
    if not times:
        raise RuntimeError("torch.profiler saw no kernel")
    return sorted(times, key=lambda kernel: -kernel.ms), wall_ms
