"""Which linear kernels are sound on this card, and which is the fastest for each class of call."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from . import autotune, devices, operands, selftest
from .autotune import Costs, Times
from .backend import Kernel
from .log import log
from .types import Call, DispatchKey, Fusion, LayerSpec, WeightSpec

_ROW_LIMITS = (1, 8, 32, 80, 160, 320, 768)  # the last class has no limit
_TIMED_ROWS = (1, 4, 24, 80, 128, 256, 512, 4096)
# N, and K for rotation 256 and for any other.
_SHAPES = {"square": (4096, 4096, 1344), "wide": (10240, 4096, 1344), "deep": (3072, 8192, 5184)}
_WIDE = 7000  # weight rows from which a kernel that does not split K fills a big card
_FEW_ROWS = 128  # up to which kernels made for few rows go first, where nothing was timed
NEEDED_BYTES = 400 << 20  # of VRAM, for checking and timing
EXTRA_PASS = "extra pass"  # the cost of one fusion that a kernel leaves to torch

# The caller sets this while it is safe to move models. It is given the bytes that are needed, and the device.
make_room: ContextVar[Callable[[int, torch.device], object] | None] = ContextVar("make_room", default=None)


def _class_of(call: Call) -> str:
    n, k = call.layers[0].weight[:2]
    shape = "wide" if n >= _WIDE else "deep" if k >= 2 * n and k > 5000 else "square"
    return f"{shape} {_TIMED_ROWS[bisect_left(_ROW_LIMITS, call.m)]}"


def _typical_call(key: DispatchKey, shape: str, m: int) -> Call:
    n, *depths = _SHAPES[shape]
    weight = WeightSpec(n, depths[key.rotation != 256], key.bits, 16 * (key.bits != 8), key.rotation, key.float_scales)
    return Call(key.device, key.dtype, (m, weight.k), (LayerSpec(weight, 0, False),))


class Ranking(NamedTuple):
    kernels: dict[str, Kernel]  # the sound ones
    rejected: dict[str, str]  # kernel name to reason
    costs: Costs  # microseconds. Empty where nothing was timed

    def order(self, call: Call) -> list[str]:
        """The kernels that can run `call`, from the fastest. One that lacks a fusion pays for the extra pass.

        Costs are those of one layer. Each further layer that a kernel joins to the first spares it two launches.
        """
        costs = self.costs.get(_class_of(call), {})
        spared = 0 if call.has_branch else 2 * (len(call.layers) - 1) / len(call.layers)

        def cost(name: str) -> tuple[float, bool, bool]:
            kernel = self.kernels[name]
            passes = len(call.fusions - kernel.fuses - {"prefix"}) - spared * kernel.joins
            misplaced = (kernel.timed_rows < math.inf) != (call.m <= _FEW_ROWS)
            return costs.get(name, math.inf) + passes * costs.get(EXTRA_PASS, 0), name == "eager", misplaced

        return sorted((name for name, kernel in self.kernels.items() if kernel.suits(call)), key=cost)

    def winners(self, key: DispatchKey) -> dict[int, str]:
        """The first choice for a plain layer, by its count of rows."""
        return {m: self.order(_typical_call(key, "square", m))[0] for m in _TIMED_ROWS}


def _begin_work(key: DispatchKey) -> None:
    if key.device.type != "cuda":
        return
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("W6A8 must check its kernels first. Run the layer once before capturing a CUDA graph.")
    if free := make_room.get():
        free(NEEDED_BYTES, key.device)


def rejections(kernels: dict[str, Kernel], key: DispatchKey, stored_as: str | None) -> dict[str, str]:
    """Why each unsound kernel is so. Eager is the reference, so it is not checked."""

    def begin() -> autotune.Compare:
        _begin_work(key)
        log.info("W6A8: checking %s on %s.", ", ".join(kernels), key.device)
        cases = selftest.linear_cases(key)
        return lambda name: selftest.check_linear(kernels[name], cases)

    return autotune.rejections([name for name in kernels if name != "eager"], stored_as, begin)


def _time_class(kernels: dict[str, Kernel], key: DispatchKey, call: Call) -> Times:
    """On a made-up layer, in microseconds."""
    x = selftest.normal(key, *call.shape)
    layers = [operands.layer(x, selftest.random_weight(key, call.n, call.k))]
    works: dict[str, autotune.Work] = {EXTRA_PASS: partial(functional.silu, x)}
    for name, kernel in kernels.items():
        if call.m <= kernel.timed_rows and kernel.suits(call):
            works[name] = partial(kernel.bind(call), x, layers, Fusion())

    # In a model, other layers push this weight out of the cache between two calls.
    evictor = x.new_empty(torch.cuda.get_device_properties(key.device).L2_cache_size, dtype=torch.uint8)
    # CPU time mostly hides behind earlier GPU work, so it counts for a quarter.
    return autotune.race(works, key.device, cpu_share=0.25, before=evictor.zero_)


def timed_costs(kernels: dict[str, Kernel], key: DispatchKey, stored_as: str) -> Costs:
    def measure() -> dict[str, Times]:
        _begin_work(key)
        if devices.free_memory(key.device) < NEEDED_BYTES:
            raise MemoryError("too little VRAM is free")
        calls = [_typical_call(key, shape, m) for shape in _SHAPES for m in _TIMED_ROWS]
        return {_class_of(call): _time_class(kernels, key, call) for call in calls}

    return autotune.costs("the kernels", stored_as, measure)


def rank(kernels: dict[str, Kernel], rejected: dict[str, str], key: DispatchKey, versions: dict[str, str]) -> Ranking:
    """Eager is timed only where it could win."""
    sound = {name: kernel for name, kernel in kernels.items() if name not in rejected}
    timed = {name: k for name, k in sound.items() if name != "eager" or devices.may_lack_tensor_cores(key.device)}
    if key.device.type != "cuda" or len(timed) < 2:
        return Ranking(sound, rejected, {})
    return Ranking(sound, rejected, timed_costs(timed, key, autotune.key_on(key.device, key[1:], versions, *timed)))
