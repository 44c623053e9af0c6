"""Rank the linear kernels on this card, once, for each class of shape."""

from __future__ import annotations

import json
from typing import NamedTuple

import torch

from . import cache, selftest
from .log import cause, log, warn_once
from .types import DispatchKey, LinearKernel

ROW_LIMITS = (1, 8, 32, 128, 768)  # the last class has no limit
WIDE = 7000  # weight rows from which a kernel that does not split K fills a big card
_TIMED = [(m, wide) for wide in (False, True) for m in (1, 4, 24, 80, 512, 4096)]


class Ranking(NamedTuple):
    by_class: list[list[str]]  # kernel names from the fastest, for each class: of narrow weights, then of wide
    rejected: dict[str, str]  # kernel name to reason


def classes_for(n: int) -> slice:
    """The classes, by row count, of a weight with n rows."""
    half = len(_TIMED) // 2
    return slice(half, None) if n >= WIDE else slice(half)


def _contenders(kernels: dict[str, LinearKernel], m: int) -> dict[str, LinearKernel]:
    # On many rows, decoding in registers can win on the square test layer and lose by 40% on a deep one.
    # And gemv hands all but one row to fused.
    most_rows = {"cuda/fused": 128, "cuda/fused-wgmma": 128, "cuda/gemv": 1}
    return {name: kernel for name, kernel in kernels.items() if m <= most_rows.get(name, m)}


def _measure(kernels: dict[str, LinearKernel], kind: DispatchKey) -> Ranking:
    rejected = {}
    for name, kernel in reversed(kernels.items()):  # the first backend compiles in the background meanwhile
        try:
            selftest.check_linear(kernel, kind)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise every type there is
            rejected[name] = cause(error)
    sound = {name: kernel for name, kernel in kernels.items() if name not in rejected}
    if len(sound) < 2 or kind.device.type != "cuda":
        return Ranking([list(sound)] * len(_TIMED), rejected)
    try:
        costs = [selftest.time_linear(_contenders(sound, m), kind, m, wide) for m, wide in _TIMED]
    except torch.OutOfMemoryError:
        warn_once("too little free VRAM to time the kernels, so they run in their default order until the next start.")
        return Ranking([list(sound)], rejected)
    return Ranking([sorted(cost, key=cost.__getitem__) for cost in costs], rejected)


def rank(kernels: dict[str, LinearKernel], kind: DispatchKey, versions: dict[str, str]) -> Ranking:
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
    if len(ranking.by_class) < len(_TIMED):
        return ranking._replace(by_class=ranking.by_class * len(_TIMED))
    cache.store(key, json.dumps(ranking).encode())
    return ranking
