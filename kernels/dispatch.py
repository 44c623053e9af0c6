"""The one table of backends, and the choice among them.

A backend is a module with `version(kind)`, which raises `UnavailableError` with the reason when it
cannot run, `linear_kernels(kind)` and, if it has them, `decode`, `fit_groups` and `head_norm`.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import autotune, eager, selftest
from .log import cause, log, warn_once
from .types import DispatchKey, Fit, Fusion, LinearKernel, Packed, UnavailableError

BACKENDS = ("cuda", "triton", "kitchen", "eager")

calls: Counter[str] = Counter()  # linear layers run so far, by kernel name

Route = list[list[tuple[str, LinearKernel]]]  # for each class of shape, kernels from the fastest

_forced = os.environ.get("COMFY_W6A8_BACKEND", "").strip().lower()
_routes: dict[tuple[object, ...], Route] = {}
_tuning_lock = threading.Lock()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run only a backend ("triton") or one of its kernels ("triton/tma"). "" chooses freely."""
    global _forced
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def survey(kind: DispatchKey, only: str = "") -> tuple[dict[str, ModuleType], dict[str, str]]:
    """The backends that accept `kind`, and the reason of each that does not."""
    if only and only not in BACKENDS:
        raise UnavailableError(f"There is no W6A8 backend {only!r}. Set COMFY_W6A8_BACKEND to one of {BACKENDS}.")
    accepted, declined = {}, {}
    for name in (only,) if only else BACKENDS:
        try:
            module = importlib.import_module(f".{name}", __package__)
            module.version(kind)
            accepted[name] = module
        except Exception as error:  # a broken Triton install raises every type there is
            declined[name] = cause(error)
    return accepted, declined


def _listed(reasons: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())


def _kernels(kind: DispatchKey, backends: dict[str, ModuleType], forced: str) -> dict[str, LinearKernel]:
    return {
        name: kernel
        for module in backends.values()
        for name, kernel in module.linear_kernels(kind).items()
        if "/" not in forced or name == forced
    }


def ranking(kind: DispatchKey, backends: dict[str, ModuleType], forced: str = "") -> autotune.Ranking:
    """Of every kernel but eager, which is the reference and always comes last."""
    kernels = {name: kernel for name, kernel in _kernels(kind, backends, forced).items() if name != "eager"}
    with _tuning_lock, _on(kind.device):
        return autotune.rank(kernels, kind, {name: module.version(kind) for name, module in backends.items()})


@cache
def route(kind: DispatchKey, forced: str = "") -> Route:
    backends, declined = survey(kind, forced.partition("/")[0])
    kernels, (by_class, rejected) = _kernels(kind, backends, forced), ranking(kind, backends, forced)
    table = [[(name, kernels[name]) for name in (*names, "eager") if name in kernels] for names in by_class]
    reasons = _listed(declined | rejected)
    if not table[0]:
        raise UnavailableError(
            f"The forced W6A8 backend {forced!r} cannot run on {kind.device} ({reasons or 'no such kernel here'}). "
            "Unset COMFY_W6A8_BACKEND to let the pack choose."
        )
    active = f"{kind.device} runs {', '.join(dict.fromkeys(ranked[0][0] for ranked in table))}"
    if not forced and table[0][0][0] == "eager":
        warn_once(f"{active}, the slow reference path ({reasons}).")
    elif rejected or BACKENDS[0] in declined:
        warn_once(f"{active} ({reasons}).")
    else:
        log.info("W6A8: %s%s.", active, f" ({reasons})" if reasons else "")
    return table


def kind_of(x: Tensor, weight: Packed) -> DispatchKey:
    return DispatchKey(x.device, x.dtype, weight.rotation, weight.group_scales.dtype == torch.float32)


def linear(
    x: Tensor, m: int, weight: Packed, bias: Tensor | None, fusion: Fusion | None, tally: Counter[str] | None
) -> Tensor:
    """x has m rows."""
    device = x.device
    if x.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return linear(x, m, weight, bias, fusion, tally)
    key = (_forced, device, x.dtype, weight.rotation, weight.group_scales.dtype, weight.codes.shape)
    table = _routes.get(key)
    if table is None:
        classes = route(kind_of(x, weight), _forced)[autotune.classes_for(weight.shape[0])]
        table = _routes[key] = [list(ranked) for ranked in classes]
    ranked = table[bisect_left(autotune.ROW_LIMITS, m)]
    while True:
        name, kernel = ranked[0]
        try:
            out = kernel(x, weight, bias, fusion)
        except Exception as error:
            if len(ranked) == 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            del ranked[0]  # for this layer shape only
            warn_once(f"{name} failed ({cause(error)}), so {ranked[0][0]} runs such layers instead.")
            continue
        calls[name] += 1
        if tally is not None:
            tally[name] += 1
        return out


@cache
def _provider(operation: str, kind: DispatchKey, forced: str) -> ModuleType:
    """The first sound backend that has `operation`. These are not worth timing."""
    backends, declined = survey(kind, forced.partition("/")[0])
    for name, module in backends.items():
        if module is not eager and hasattr(module, operation):
            try:
                getattr(selftest, f"check_{operation}")(module, kind)
                return module
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                declined[name] = cause(error)
                warn_once(f"{name} cannot run {operation} ({declined[name]}), so the next backend does.")
    if kind.device.type != "cpu" and not forced:
        warn_once(f"{operation} takes the slow reference path on {kind.device} ({_listed(declined)}).")
    return eager


def _run(operation: str, kind: DispatchKey, *arguments: object) -> Any:
    with _on(kind.device):
        return getattr(_provider(operation, kind, _forced), operation)(*arguments)


def decode(weight: Packed) -> Tensor:
    """The rotated weight as INT8 [N, K]."""
    return _run("decode", kind_of(weight.row_scales, weight), weight)


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x has four dimensions, and each of its rows is whole and aligned to 16 bytes."""
    return _run("head_norm", DispatchKey(x.device, x.dtype), x, weight, eps)


def fit_groups(
    rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool = False, dither: Tensor | None = None
) -> Fit:
    """See `eager.search.fit_groups`."""
    kind = DispatchKey(rotated.device, torch.float32)
    return _run("fit_groups", kind, rotated.contiguous(), row_scales.contiguous(), group_size, emit, dither)
