"""The one table of backends, and the choice among what they declare."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import autotune, eager, selftest, torch_internals, unfused
from .backend import Backend, Kernel
from .devices import is_out_of_memory
from .log import cause, log, warn_once
from .ranking import Ranking, rank, rejections
from .tally import Tally
from .types import Call, DispatchKey, Fit, Fusion, Layer, Packed, Run, UnavailableError, WeightSpec

BACKENDS = ("cuda", "triton", "kitchen", "eager")  # modules, each with a `BACKEND`
_MAX_CHOICES = 4096

calls: Counter[str] = Counter()  # linear layers run so far, by kernel name

# Around first-use checks and timing. A caller that records the allocations of a forward puts its pause here.
unrecorded: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


class _Choice:
    """The kernel that runs one `Call`, and those to try if it fails."""

    def __init__(self, call: Call, ranked: list[tuple[str, Kernel]]) -> None:
        self.call, self.ranked = call, ranked
        self.name: str = ranked[0][0]
        self.run: Run | None = None

    def may_have_written(self) -> bool:
        """After a failure, over a residual that it was to add to in place."""
        kernel = self.ranked[0][1]
        is_bound = self.run is not None
        return is_bound and unfused.absorbs_residual(kernel, self.call) and not kernel.writes_once(self.call)


class _Thread(threading.local):
    forced = os.environ.get("COMFY_W6A8_BACKEND", "").strip().lower()

    def __init__(self) -> None:
        self.choices: dict[tuple[object, ...], _Choice] = {}  # a bound kernel holds its arguments, so it is not shared


_thread = _Thread()
_tuning_lock = threading.Lock()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """On this thread, run only a backend ("triton") or one of its kernels ("triton/tma"). "" chooses freely.

    A call that the named kernel is not made for goes to another of the same backend.
    """
    previous, _thread.forced = _thread.forced, name
    try:
        yield
    finally:
        _thread.forced = previous


def forced() -> str:
    return _thread.forced


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _accepting(key: DispatchKey, forced: str, declined: dict[str, str]) -> Iterator[tuple[str, Backend]]:
    """Each backend that accepts `key`, imported only once it is reached. The others' reasons go into `declined`."""
    only = forced.partition("/")[0]
    if only and only not in BACKENDS:
        raise UnavailableError(f"There is no W6A8 backend {only!r}. Set COMFY_W6A8_BACKEND to one of {BACKENDS}.")
    for name in (only,) if only else BACKENDS:
        if name in declined:
            continue
        try:
            backend = importlib.import_module(f".{name}", __package__).BACKEND
            backend.version(key)
        except Exception as error:  # a broken Triton install raises every type there is
            declined[name] = cause(error)
        else:
            yield name, backend


def survey(key: DispatchKey, only: str = "") -> tuple[dict[str, Backend], dict[str, str]]:
    """The backends that accept `key`, and the reason of each that does not."""
    declined: dict[str, str] = {}
    return dict(_accepting(key, only, declined)), declined


def start_compiling(key: DispatchKey, k: int) -> None:
    """Have the first backend that accepts `key` compile, in the background, what layers of up to k columns need."""
    for _, backend in itertools.islice(_accepting(key, _thread.forced, {}), 1):
        backend.start_compiling(key, k)


def _listed(reasons: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    return "; ".join(f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())


class Route(NamedTuple):
    """What can run the layers of one `DispatchKey`."""

    ranking: Ranking
    declined: dict[str, str]  # backend name to reason
    notice: str  # what the user should be told, if this is not the fastest path that the card could have


def _stored_as(key: DispatchKey, *facts: object) -> str | None:
    """Off a GPU, checking is quick or there is nothing to check."""
    return autotune.key_on(key.device, key[1:], *facts) if key.device.type == "cuda" else None


def _rank(key: DispatchKey, forced: str, declined: dict[str, str]) -> Ranking:
    kernels: dict[str, Kernel] = {}
    rejected: dict[str, str] = {}
    versions = {}
    for name, backend in _accepting(key, forced, declined):
        offered, versions[name] = backend.linear_kernels(key), backend.version(key)
        kernels |= offered
        rejected |= rejections(offered, key, _stored_as(key, name, versions[name]))
        takes_any_rows = any(kernels[each].timed_rows == math.inf for each in offered.keys() - rejected)
        if name == "cuda" and takes_any_rows and not forced:
            # It takes seconds to compile for each format, and has lost wherever both were timed.
            declined["triton"] = "it is tried only where the CUDA kernels do not work"
    return rank(kernels, rejected, key, versions)


@cache
def route(key: DispatchKey, forced: str) -> Route:
    """The first call for a key checks and times the kernels, unless that is on disk."""
    declined: dict[str, str] = {}
    with _tuning_lock, _on(key.device), unrecorded():
        ranking = _rank(key, forced, declined)

    reasons = _listed(declined | ranking.rejected)
    if not ranking.kernels or ("/" in forced and forced not in ranking.kernels):
        raise UnavailableError(
            f"The forced W6A8 backend {forced!r} cannot run on {key.device} ({reasons or 'no such kernel here'}). "
            "Unset COMFY_W6A8_BACKEND to let the pack choose."
        )
    active = f"{key.device} runs {forced or ', '.join(dict.fromkeys(ranking.winners(key).values()))}"
    if not forced and list(ranking.kernels) == ["eager"]:
        return Route(ranking, declined, f"{active}, the slow reference path ({reasons}).")
    if ranking.rejected.keys() - {"kitchen"} or BACKENDS[0] in declined:  # beside ours, kitchen's would not be missed
        return Route(ranking, declined, f"{active} ({reasons}).")
    log.info("W6A8: %s%s.", active, f" ({reasons})" if reasons else "")
    return Route(ranking, declined, "")


def key_of(device: torch.device, dtype: torch.dtype, weight: WeightSpec) -> DispatchKey:
    return DispatchKey(device, dtype, weight.rotation, weight.float_scales, weight.bits)


def _choose(call: Call) -> _Choice:
    """Of the kernels that are sound for each of the call's formats."""
    routes = [route(key_of(call.device, call.dtype, layer.weight), _thread.forced) for layer in call.layers]
    for notice in filter(None, (each.notice for each in routes)):
        warn_once(notice)
    ranking = routes[0].ranking
    names = [name for name in ranking.order(call) if all(name in each.ranking.kernels for each in routes)]
    names.sort(key=lambda name: name != _thread.forced)
    return _Choice(call, [(name, ranking.kernels[name]) for name in names])


def linear(x: Tensor, layers: Sequence[Layer], fusion: Fusion, tallies: Sequence[Counter[str]]) -> Tensor:
    """The operands are checked."""
    device, thread = x.device, _thread
    if x.is_cuda and device.index != torch_internals.current_device():
        with torch.cuda.device(device):
            return linear(x, layers, fusion, tallies)

    specs = layers[0].spec if len(layers) == 1 else tuple([layer.spec for layer in layers])
    signature = (
        thread.forced,
        device,
        x.dtype,
        x.shape,
        specs,
        fusion.act,
        fusion.prefix is None,
        fusion.residual is None,
    )
    if (choice := thread.choices.get(signature)) is None:
        if len(thread.choices) >= _MAX_CHOICES:
            thread.choices.clear()
        choice = thread.choices[signature] = _choose(Call.of(x, layers, fusion))

    while True:
        try:
            if choice.run is None:
                choice.run = unfused.bind(choice.ranked[0][1], choice.call)
            out = choice.run(x, layers, fusion)
            break
        except Exception as error:
            if len(choice.ranked) == 1 or choice.name == thread.forced or is_out_of_memory(error):
                raise
            is_spoilt = fusion.in_place and choice.may_have_written()
            failed, _ = choice.ranked.pop(0)  # for this call's shape only
            choice.name, choice.run = choice.ranked[0][0], None
            warn_once(f"{failed} failed ({cause(error)}), so {choice.name} runs such layers instead.")
            if is_spoilt:
                raise RuntimeError(
                    f"The W6A8 kernel {failed} failed ({cause(error)}) in the middle of a layer. "
                    f"Run the workflow again, and {choice.name} takes its place."
                ) from error

    calls[choice.name] += len(layers)
    for tally in tallies:
        tally[choice.name] += 1
        if type(tally) is Tally:
            tally.shape = choice.call.shape
    return out


def _check_operation(operation: str, key: DispatchKey, name: str, backend: Backend) -> dict[str, str]:
    def compare(name: str) -> None:
        with _on(key.device), unrecorded():
            selftest.OPERATIONS[operation](backend.operations[operation], key)

    return autotune.rejections([name], _stored_as(key, operation, name, backend.version(key)), lambda: compare)


@cache
def _provider(operation: str, key: DispatchKey, forced: str) -> Callable[..., Any]:
    """From the first sound backend that has `operation`. These are not worth timing."""
    declined: dict[str, str] = {}
    for name, backend in _accepting(key, forced, declined):
        if name != "eager" and (function := backend.operations.get(operation)):
            if not (rejected := _check_operation(operation, key, name, backend)):
                return function
            declined |= rejected
            warn_once(f"{name} cannot run {operation} ({declined[name]}), so the next backend does.")
    if key.device.type != "cpu" and not forced:
        warn_once(f"{operation} takes the slow reference path on {key.device} ({_listed(declined)}).")
    return eager.BACKEND.operations[operation]


def run(operation: str, key: DispatchKey, *arguments: object) -> Any:
    """One of eager's `operations`, on checked operands."""
    function = _provider(operation, key, _thread.forced)
    if key.device.type != "cuda" or key.device.index == torch_internals.current_device():
        return function(*arguments)
    with torch.cuda.device(key.device):
        return function(*arguments)


def decode(weight: Packed) -> Tensor:
    """The rotated weight as INT8 [N, K]."""
    if weight.bits == 8:
        return weight.codes
    return run("decode", key_of(weight.codes.device, torch.float32, weight.spec), weight)


def fit_groups(
    rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool = False, dither: Tensor | None = None,
    bits: int = 6,
) -> Fit:  # fmt: skip
    """See `eager.search.fit_groups`."""
    key = DispatchKey(rotated.device, torch.float32, bits=bits)
    return run("fit_groups", key, rotated.contiguous(), row_scales.contiguous(), group_size, emit, dither, bits)
