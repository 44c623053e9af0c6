"""Rank the linear kernels on this card, once, for each class of row count."""

from __future__ import annotations

import json
from typing import NamedTuple

import torch

from . import cache, probes
from .notices import cause, log, warn_once
from .operands import Kind, LinearKernel

ROW_LIMITS = (8, 32, 128, 1024)  # the last class has no limit
_TIMED_ROWS = (1, 24, 80, 512, 4096)


class Ranking(NamedTuple):
    by_rows: list[list[str]]  # for each class, kernel names from the fastest
    rejected: dict[str, str]  # kernel name to reason


def _measure(kernels: dict[str, LinearKernel], kind: Kind) -> Ranking:
    sound, rejected = {}, {}
    for name, kernel in kernels.items():
        try:
            probes.check_linear(kernel, kind)
            sound[name] = kernel
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise every type there is
            rejected[name] = cause(error)
    if len(sound) < 2 or kind.device.type != "cuda":
        return Ranking([list(sound)] * len(_TIMED_ROWS), rejected)
    try:
        costs = [probes.time_linear(sound, kind, m) for m in _TIMED_ROWS]
    except torch.OutOfMemoryError:
        warn_once("too little free VRAM to time the kernels, so they run in their default order until the next start.")
        return Ranking([list(sound)], rejected)
    return Ranking([sorted(cost, key=cost.__getitem__) for cost in costs], rejected)


def rank(kernels: dict[str, LinearKernel], kind: Kind, versions: dict[str, str]) -> Ranking:
    """The stored ranking for this card and these versions, or a fresh one."""
    if not kernels or kind.device.type != "cuda":
        return _measure(kernels, kind)
    key = repr((torch.cuda.get_device_name(kind.device), torch.__version__, kind[1:], versions, list(kernels)))
    if stored := cache.load(key):
        return Ranking(*json.loads(stored))
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("W6A8 must check its kernels first. Run the layer once before capturing a CUDA graph.")
    log.info("W6A8: checking and timing kernels for %s. The result is kept.", torch.cuda.get_device_name(kind.device))
    ranking = _measure(kernels, kind)
    if len(ranking.by_rows) < len(_TIMED_ROWS):
        return ranking._replace(by_rows=ranking.by_rows * len(_TIMED_ROWS))
    cache.store(key, json.dumps(ranking).encode())
    return ranking
