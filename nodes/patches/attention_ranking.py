"""Check and time the attention kernels on this card, once for each class of call."""

from __future__ import annotations

import importlib.metadata
import threading
import warnings
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import autotune
from ...kernels.log import cause, warn_once
from ...kernels.types import WrongResultError
from ..host import compat
from .attention_kernels import LONGEST, Call, Kernel, candidates, is_exact

# Relative L2 error on normal noise. Rounding to BF16 gives under 1%, 8 bits a few percent, a wrong index far more.
_EXACT_TOLERANCE, _TOLERANCE = 0.02, 0.1
_MARGIN = 1.05  # by which a kernel must beat ComfyUI's own, so that noise in the timing changes nothing
_FEWEST_FLOPS = 1 << 33  # of a call that is worth timing. A smaller one takes under half a millisecond on any RTX
_TRIAL_ELEMENTS = 1 << 23  # of each of q, k and v. A trial has fewer heads than its call
_LONGEST_MASKED = 2048  # with a mask for each query, whose size is the product of the lengths
_CHECKED_QUERIES = 64
_PACKAGES = ("comfy-kitchen", "xformers", "flash-attn", "sageattention")


class Ranking(NamedTuple):
    costs: dict[str, float]  # of the sound kernels: milliseconds for one query and key of one head
    rejected: dict[str, str]  # kernel name to reason


_rankings: dict[tuple[Call, bool], Ranking] = {}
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

    def check(self, kernels: dict[str, Kernel], name: str) -> None:
        """Against float32, on queries from the first to the last, one head at a time."""
        call = self.call
        rows = torch.linspace(0, call.queries - 1, _CHECKED_QUERIES, dtype=torch.float32, device=call.device).long()
        got = self.run(kernels[name])[:, rows].unflatten(-1, (call.heads, call.width)).float()
        bias = got.new_zeros(())
        if self.mask is not None:
            mask = self.mask[0].expand(1, call.queries, call.keys)[:, rows]
            bias = mask.float().log() if mask.dtype == torch.bool else mask.float()

        expected = torch.empty_like(got)
        for head in range(call.heads):
            k, v = (t[:, :, head * call.kv_heads // call.heads].float() for t in (self.k, self.v))
            scores = self.q[:, rows, head].float() @ k.mT * call.width**-0.5
            expected[:, :, head] = (scores + bias).softmax(dim=-1) @ v
        error = float((got - expected).norm() / expected.norm())
        if not error <= (_EXACT_TOLERANCE if is_exact(name) else _TOLERANCE):
            warn_once(f"the attention kernel {name} gives wrong results on this card, so the pack does not choose it.")
            raise WrongResultError(f"it differs from the reference on this card (relative error {error:.3g})")

    def costs(self, kernels: dict[str, Kernel]) -> autotune.Times:
        """Milliseconds for one query and key of one head. Launching is left out, as it does not grow with the call."""
        works = {name: partial(self.run, kernel) for name, kernel in kernels.items()}
        times = autotune.race(works, self.call.device)
        return times._replace(costs={name: cost / 1e3 / self.call.scores for name, cost in times.costs.items()})


@cache
def _versions() -> list[str]:
    return [found.version for name in _PACKAGES for found in importlib.metadata.distributions(name=name)]


def _tune(call: Call, kernels: dict[str, Kernel]) -> Ranking:
    trial = cache(partial(_Trial, call))  # made only if something is not on disk
    stored_as = autotune.key_on(call.device, "attention", _versions(), call.shape_class())
    rejected = autotune.rejections(kernels, stored_as, lambda: partial(trial().check, kernels))
    sound = {name: kernel for name, kernel in kernels.items() if name not in rejected}
    costs = autotune.costs("attention kernels", f"{stored_as} {list(sound)}", lambda: {"": trial().costs(sound)})
    return Ranking(costs.get("", {}), rejected)


def rank(call: Call, exact: bool) -> Ranking:
    """With `exact`, no other kernel is so much as tried."""
    kernels = {name: kernel for name, kernel in candidates(call).items() if is_exact(name) or not exact}
    key = call.shape_class(), exact
    with _lock, compat.outliving_the_block(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch explains each backend that it turns down
        try:
            _rankings[key] = _rankings.get(key) or _tune(call, kernels)
        except Exception as error:  # mostly a full card, on which ComfyUI's kernel may still run
            warn_once(f"attention kernels could not be checked ({type(error).__name__}), so ComfyUI's own runs.")
            _rankings[key] = Ranking({}, dict.fromkeys(kernels, cause(error)))
    return _rankings[key]


def fastest(call: Call, exact: bool) -> tuple[str, Kernel]:
    """ComfyUI's own kernel for a small call that it may run, and where no other is sound."""
    kernels, own = candidates(call), call.comfy_kernel
    may_run_own = is_exact(own) or not exact
    if may_run_own and 4 * call.scores * call.width < _FEWEST_FLOPS:
        return own, kernels[own]

    costs = rank(call, exact).costs
    name = min(costs, key=lambda name: costs[name] / (_MARGIN if name == own else 1), default=own)
    if name == own and not may_run_own:
        warn_once(f"no exact attention kernel works here, so ComfyUI's {own} runs, which is not exact.")
    return name, kernels[name]


def give_up(call: Call, name: str, error: Exception) -> None:
    """For a kernel that passed its trial and then failed in a model. It holds until the next start."""
    for (kind, _), ranking in _rankings.items():
        if kind == call.shape_class() and name in ranking.costs:
            del ranking.costs[name]
            ranking.rejected[name] = cause(error)
    warn_once(f"the attention kernel {name} failed ({cause(error)}), so ComfyUI's {call.comfy_kernel} runs instead.")
