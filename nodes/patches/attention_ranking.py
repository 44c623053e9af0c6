"""Check and time the attention kernels on this card, once for each class of call."""

from __future__ import annotations

import importlib.metadata
import json
import math
import platform
import threading
import time
import warnings
from dataclasses import dataclass, field
from functools import cache as memoized
from functools import partial

import torch
from torch import Tensor

from ...kernels import cache
from ...kernels.devices import is_out_of_memory
from ...kernels.log import cause, warn_once
from ...kernels.timing import Times, is_scattered
from ..host import compat
from .attention_kernels import LONGEST, Call, Kernel, candidates, is_exact

# Relative L2 error on normal noise. Rounding to BF16 gives under 1%, 8 bits a few percent, a wrong index far more.
_EXACT_TOLERANCE, _TOLERANCE = 0.02, 0.1
_MARGIN = 1.05  # by which a kernel must beat ComfyUI's own, so that noise in the timing changes nothing
_TRIAL_ELEMENTS = 1 << 24  # of each of q, k and v. A trial keeps the call's lengths, and has fewer heads
_LONGEST_MASKED = 4096  # with a mask for each query, whose size is the product of the lengths
_CHECKED_QUERIES = 64
_PACKAGES = ("comfy-kitchen", "xformers", "flash-attn", "sageattention")


@dataclass
class Ranking:
    costs: dict[str, float] = field(default_factory=dict)  # milliseconds for one query and key of one head
    wrong: dict[str, str] = field(default_factory=dict)  # kernels that gave a wrong result. This is final
    failed: dict[str, str] = field(default_factory=dict)  # kernels that raised. They are tried at the next start
    is_disturbed: bool = False  # then `costs` serve until the next start only


_rankings: dict[Call, Ranking] = {}
_lock = threading.Lock()


class _Trial:
    """Made-up inputs like those of a call, small enough for any card."""

    def __init__(self, call: Call) -> None:
        longest, group = _LONGEST_MASKED if call.mask_per_query else LONGEST, call.heads // call.kv_heads
        queries, keys = min(call.queries, longest), min(call.keys, longest)
        room = max(_TRIAL_ELEMENTS // (max(queries, keys) * call.width * group), 1)
        kv_heads = min(call.kv_heads, room)
        batch = min(call.batch, room // kv_heads)
        self.call = call._replace(batch=batch, heads=kv_heads * group, kv_heads=kv_heads, queries=queries, keys=keys)

        generator = torch.Generator(call.device).manual_seed(4)  # leaves the user's seed alone
        normal = partial(torch.randn, dtype=call.dtype, device=call.device, generator=generator)
        self.q = normal(batch, queries, kv_heads * group, call.width)
        self.k, self.v = (normal(batch, keys, kv_heads, call.width) for _ in range(2))

        self.mask: Tensor | None = None
        if call.mask_dtype is not None:
            allowed = normal(1, 1, queries if call.mask_per_query else 1, keys) > -0.5
            allowed[..., 0] = True
            self.mask = allowed
            if call.mask_dtype != torch.bool:
                self.mask = torch.zeros_like(allowed, dtype=call.mask_dtype).masked_fill_(~allowed, -10000)

    def run(self, kernel: Kernel) -> Tensor:
        call = self.call
        q, k, v = (t.transpose(1, 2) if call.heads_first else t.flatten(2) for t in (self.q, self.k, self.v))
        grouped = {"enable_gqa": True} if call.heads != call.kv_heads else {}
        return kernel(q, k, v, call.heads, mask=self.mask, skip_reshape=call.heads_first, **grouped)

    def error(self, kernel: Kernel) -> float:
        """Against float32, on queries from the first to the last, one head at a time."""
        call = self.call
        rows = torch.linspace(0, call.queries - 1, _CHECKED_QUERIES, dtype=torch.float32, device=call.device).long()
        got = self.run(kernel)[:, rows].unflatten(-1, (call.heads, call.width)).float()
        bias = got.new_zeros(())
        if self.mask is not None:
            mask = self.mask[0].expand(1, call.queries, call.keys)[:, rows]
            bias = mask.float().log() if mask.dtype == torch.bool else mask.float()

        expected = torch.empty_like(got)
        for head in range(call.heads):
            k, v = (t[:, :, head * call.kv_heads // call.heads].float() for t in (self.k, self.v))
            scores = self.q[:, rows, head].float() @ k.mT * call.width**-0.5
            expected[:, :, head] = (scores + bias).softmax(dim=-1) @ v
        return float((got - expected).norm() / expected.norm())

    def _ms(self, kernel: Kernel, repeats: int) -> float:
        """Wall time, which counts the launches where they are what a model would wait for."""
        one = self.q[0, 0, 0, 0]
        one.item()  # waits for the device, of whatever make
        began = time.perf_counter()
        for _ in range(repeats):
            self.run(kernel)
        one.item()
        return (time.perf_counter() - began) * 1e3 / repeats

    def costs(self, kernels: dict[str, Kernel]) -> Times:
        """The best of three turns, each of about 3 ms or one call."""
        repeats = {name: min(math.ceil(3 / self._ms(kernel, 1)), 30) for name, kernel in kernels.items()}
        turns = [{name: self._ms(kernel, repeats[name]) for name, kernel in kernels.items()} for _ in range(3)]
        costs = {name: min(turn[name] for turn in turns) / self.call.scores for name in kernels}
        scattered = sum(is_scattered([turn[name] * 1e3 for turn in turns]) for name in kernels)
        return Times(costs, is_disturbed=2 * scattered >= len(kernels))


@memoized
def _machine(device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {platform.machine()}"
    versions = [found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)]
    return repr((card, torch.__version__, torch.backends.cudnn.version(), versions))


def _cache_key(call: Call) -> str:
    return f"attention 1 {_machine(call.device)} {call.shape_class()}"


def _measure(call: Call, kernels: dict[str, Kernel], untried: list[str], ranking: Ranking) -> None:
    trial, sound = _Trial(call), []
    for name in untried:
        try:
            error = trial.error(kernels[name])
        except Exception as failure:  # mostly a kernel that is not for this card, dtype or mask
            if is_out_of_memory(failure):
                raise
            ranking.failed[name] = cause(failure)
            continue
        if error <= (_EXACT_TOLERANCE if is_exact(name) else _TOLERANCE):
            sound.append(name)
        else:
            ranking.wrong[name] = f"it differs from the reference on this card (relative error {error:.3g})"
            warn_once(f"the attention kernel {name} gives wrong results on this card, so the pack does not choose it.")

    if sound:  # times compare only within one trial, so the others run again too
        timed = {name: kernels[name] for name in kernels if name in (*ranking.costs, *sound)}
        ranking.costs, ranking.is_disturbed = trial.costs(timed)
    if ranking.is_disturbed:
        warn_once("something else used the GPU while attention was timed, so the next start times it again.")
    kept_costs = {} if ranking.is_disturbed else ranking.costs
    cache.store(_cache_key(call), json.dumps([kept_costs, ranking.wrong]).encode())


def rank(call: Call, exact: bool) -> Ranking:
    """With `exact`, no other kernel is so much as tried."""
    kernels = {name: kernel for name, kernel in candidates(call).items() if is_exact(name) or not exact}
    with _lock:
        ranking = _rankings.get(call.shape_class())
        if ranking is None:
            stored = cache.load(_cache_key(call))
            ranking = _rankings[call.shape_class()] = Ranking(*json.loads(stored)) if stored else Ranking()

        untried = [name for name in kernels if name not in (*ranking.costs, *ranking.wrong, *ranking.failed)]
        if untried:
            try:
                with compat.outliving_the_block(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # torch explains each backend that it turns down
                    _measure(call, kernels, untried, ranking)
            except Exception as error:
                ranking.failed |= {name: cause(error) for name in untried if name not in ranking.wrong}
                warn_once(
                    f"attention kernels could not be timed ({type(error).__name__}), "
                    "so the untimed ones are not used until the next start."
                )
    return ranking


def fastest(call: Call, exact: bool) -> tuple[str, Kernel]:
    """ComfyUI's own kernel where no other is sound."""
    kernels, own = candidates(call), call.host_kernel
    costs = {
        name: cost / (_MARGIN if name == own else 1)
        for name, cost in rank(call, exact).costs.items()
        if name in kernels and (is_exact(name) or not exact)
    }
    name = min(costs, key=costs.__getitem__, default=own)
    if exact and not is_exact(name):
        warn_once(f"no exact attention kernel works here, so ComfyUI's {own} runs, which is not exact.")
    return name, kernels[name]


def give_up(call: Call, name: str, error: Exception) -> None:
    """For a kernel that passed its trial and then failed in a model. It holds until the next start."""
    ranking = _rankings[call.shape_class()]
    if name not in ranking.failed:
        ranking.failed[name] = cause(error)
        ranking.costs.pop(name, None)
        warn_once(f"the attention kernel {name} failed ({cause(error)}), so ComfyUI's {call.host_kernel} runs instead.")
