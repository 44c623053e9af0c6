"""Which linear kernels are sound on this card, and which is the fastest for each class of call. It is kept on disk."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch

from . import cache, devices, selftest, timing
from .backend import Kernel
from .log import cause, log, warn_once
from .types import Call, DispatchKey, LayerSpec, WeightSpec, WrongResultError

ROW_LIMITS = (1, 8, 32, 80, 160, 320, 768)  # the last class has no limit
_TIMED_ROWS = (1, 4, 24, 80, 128, 256, 512, 4096)
# N, and K for rotation 256 and for any other.
_SHAPES = {"square": (4096, 4096, 1344), "wide": (10240, 4096, 1344), "deep": (3072, 8192, 5184)}
_WIDE = 7000  # weight rows from which a kernel that does not split K fills a big card
_FEW_ROWS = 128  # up to which kernels made for few rows go first, where nothing was timed
NEEDED_BYTES = 400 << 20  # of VRAM, for checking and timing

# A host sets this while it is safe to move models. It is given the bytes that are needed, and the device.
make_room: ContextVar[Callable[[int, torch.device], object] | None] = ContextVar("make_room", default=None)

Costs = dict[str, dict[str, float]]  # microseconds, by class and kernel name


def _class_of(call: Call) -> str:
    n, k = call.layers[0].weight[:2]
    shape = "wide" if n >= _WIDE else "deep" if k >= 2 * n and k > 5000 else "square"
    return f"{shape} {_TIMED_ROWS[bisect_left(ROW_LIMITS, call.m)]}"


def _typical_call(key: DispatchKey, shape: str, m: int) -> Call:
    n, *depths = _SHAPES[shape]
    weight = WeightSpec(n, depths[key.rotation != 256], key.bits, 16 * (key.bits != 8), key.rotation, key.float_scales)
    return Call(key.device, key.dtype, (m, weight.k), (LayerSpec(weight, 0, False),))


class Ranking(NamedTuple):
    kernels: dict[str, Kernel]  # the sound ones
    rejected: dict[str, str]  # kernel name to reason
    costs: Costs  # empty where nothing was timed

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
            return costs.get(name, math.inf) + passes * costs.get(timing.EXTRA_PASS, 0), name == "eager", misplaced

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
    """A verdict is kept only if the kernel ran. After any other failure, the next start tries again."""
    verdicts: dict[str, str] = json.loads((stored_as and cache.load(stored_as)) or "{}")
    failures = {}
    if unchecked := [name for name in kernels if name not in verdicts and name != "eager"]:
        _begin_work(key)
        log.info("W6A8: checking %s on %s.", ", ".join(unchecked), key.device)
        cases = selftest.linear_cases(key)
        for name in reversed(unchecked):  # the first backend compiles in the background meanwhile
            try:
                selftest.check_linear(kernels[name], cases)
                verdicts[name] = ""
            except WrongResultError as error:
                verdicts[name] = cause(error)
            except Exception as error:  # compilers and drivers raise every type there is
                if devices.is_out_of_memory(error):
                    raise  # ComfyUI then unloads its models, and the next run checks again
                failures[name] = cause(error)
        if stored_as:
            cache.store(stored_as, json.dumps(verdicts).encode())
    return {name: reason for name, reason in verdicts.items() if reason} | failures


def timed_costs(kernels: dict[str, Kernel], key: DispatchKey, stored_as: str) -> Costs:
    if stored := cache.load(stored_as):
        return json.loads(stored)
    _begin_work(key)
    untimed = "so they run in their default order until the next start"
    if devices.free_memory(key.device) < NEEDED_BYTES:
        warn_once(f"too little VRAM is free to time the kernels, {untimed}.")
        return {}

    measured = {}
    try:
        for call in [_typical_call(key, shape, m) for shape in _SHAPES for m in _TIMED_ROWS]:
            contenders = {name: k for name, k in kernels.items() if call.m <= k.timed_rows and k.suits(call)}
            measured[_class_of(call)] = timing.time_linear(contenders, key, call)
    except Exception as error:  # the kernels are sound, so the workflow can go on
        warn_once(f"timing the kernels failed ({cause(error)}), {untimed}.")
        return {}

    costs = {name: times.costs for name, times in measured.items()}
    if 4 * sum(times.is_disturbed for times in measured.values()) > len(measured):
        warn_once("something else used the GPU while the kernels were timed, so the next start times them again.")
    else:
        cache.store(stored_as, json.dumps(costs).encode())
    return costs


def rank(kernels: dict[str, Kernel], key: DispatchKey, versions: dict[str, str]) -> Ranking:
    """Eager is the reference, so it is not checked. It is timed only where it could win."""
    on_gpu = key.device.type == "cuda"
    setting = repr((torch.cuda.get_device_name(key.device), torch.__version__, key[1:], versions)) if on_gpu else None
    rejected = rejections(kernels, key, setting)
    sound = {name: kernel for name, kernel in kernels.items() if name not in rejected}
    timed = {name: k for name, k in sound.items() if name != "eager" or devices.may_lack_tensor_cores(key.device)}
    costs = timed_costs(timed, key, f"{setting} {list(timed)}") if on_gpu and len(timed) > 1 else {}
    return Ranking(sound, rejected, costs)
