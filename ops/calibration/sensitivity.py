"""What rounding each layer costs a network's output, measured by running the network with noisy weights.

A run for each layer would take too long, and a backward pass needs more of a model than that it runs. So one run
disturbs all layers of a role, or of a band of blocks, and a layer's cost is fitted to the totals of both.
"""

from __future__ import annotations

import contextlib
import math
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels import codec
from ..layer_kinds import is_modulation
from ..quantize import hessian
from ..quantize.quantizer import rotation_for

_MOST_ROLES, _BANDS = 24, 7
MOST_RUNS = 2 + _MOST_ROLES + _BANDS

# Any change reshuffles the rounding of activations. Noise this faint shows that floor alone, and it is subtracted.
_FAINT, _LEAST_SIGNAL = 0.002, 0.1
# Relative weight error, were all layers disturbed at once: above the floor, yet answered in proportion.
_STRENGTH, _STRONGEST = 0.07, 0.3
_RANK = 64  # of the noise
# A modulation layer's input follows the prompt, so GPTQ does not foresee this share of it.
_UNFORESEEN = 0.25
_FITTING_ROUNDS = 20

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")  # of a block. One that ends a name tells the layers of an MLP apart

Group = list[str]
Run = Callable[[], Sequence[Tensor]]  # the network's outputs, always for the same inputs


def _by_key(layers: Iterable[str], key: Callable[[str], str]) -> list[Group]:
    groups: dict[str, Group] = {}
    for layer in layers:
        groups.setdefault(key(layer), []).append(layer)
    return list(groups.values())


def roles(sizes: Mapping[str, int]) -> list[Group]:
    """The same layer of every block of a stack. Where there are too many, the smallest count as one."""
    found = _by_key(sizes, partial(_INDEX.sub, "#"))
    found.sort(key=lambda group: -sum(sizes[layer] for layer in group))
    if len(found) <= _MOST_ROLES:
        return found
    return [*found[: _MOST_ROLES - 1], [layer for group in found[_MOST_ROLES - 1 :] for layer in group]]


def _block(layer: str) -> str:
    return layer[: index.end()] if (index := _INDEX.search(layer)) else ""


def bands(layers: Iterable[str]) -> list[Group]:
    """Of layers in the order in which they run. The first and the last block are unlike the rest, so they are apart."""
    blocks = _by_key(layers, _block)
    if len(blocks) <= _BANDS:
        return blocks
    inner = [1 + (len(blocks) - 2) * band // (_BANDS - 2) for band in range(_BANDS - 1)]
    edges = zip([0, *inner], [*inner, len(blocks)], strict=True)
    return [[layer for block in blocks[start:end] for layer in block] for start, end in edges]


def spread(sizes: Mapping[str, int], totals: Sequence[tuple[Group, float]]) -> dict[str, float]:
    """A cost for each layer, such that each group has its total (iterative proportional fitting).

    Where measured totals disagree, the later ones hold.
    """
    costs = {layer: math.sqrt(size) for layer, size in sizes.items()}
    for group, total in [*totals] * _FITTING_ROUNDS:
        if now := sum(costs[layer] for layer in group):
            costs |= {layer: costs[layer] / now * total for layer in group}
    return costs


class _Noise(NamedTuple):
    """A weight error of relative size 1, as the product of two factors."""

    down: Tensor  # [K, rank]
    up: Tensor  # [rank, N]


def _noise(layer: str, module: nn.Module, x: Tensor, inputs: Tensor | None, unseen: float) -> _Noise:
    """As rounding leaves it: in proportion to each row's size and, with the Hessian `inputs`, as GPTQ shapes it."""
    k, generator = x.shape[-1], torch.Generator().manual_seed(zlib.crc32(layer.encode()))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(x.device)

    # The weight may be packed or offloaded, so the layer itself is asked for the sizes of its rows.
    # The difference removes the bias, and new signs remove the directions that the weight prefers.
    trial = (normal(_RANK, k) / math.sqrt(k)).to(x.dtype)
    positive, negative = module.forward(torch.cat([trial, -trial])).float().chunk(2)
    up = (positive - negative) * normal(*positive.shape).sign() / (2 * math.sqrt(_RANK))

    down = normal(_RANK, k)
    if inputs is not None and (rotation := rotation_for(k)):
        shares = hessian.gptq_feedback(inputs.to(x.device), rotation).shares
        handed_on = torch.bmm(hessian.as_blocks(down, shares.shape[1]), shares.mT).transpose(0, 1).flatten(1)
        unforeseen = _UNFORESEEN if is_modulation(layer) else unseen
        down = math.sqrt(1 - unforeseen) * codec.rotate(handed_on, rotation) + math.sqrt(unforeseen) * normal(_RANK, k)
    return _Noise(down.t().cpu(), up.cpu())


class _Disturbance:
    """Adds noise to the outputs of some layers. All are hooked throughout, so that every run takes the same kernels."""

    def __init__(self, hessians: Mapping[str, Tensor], unseen: float) -> None:
        self._hessians, self._unseen = hessians, unseen
        self._noises: dict[str, _Noise | None] = {}  # made when the layer first runs, on its device
        self._strength = 0.0
        self.ran: dict[str, None] = {}  # in order

    def choose(self, group: Group, strength: float) -> None:
        self._noises, self._strength = dict.fromkeys(group), strength

    def hook(self, layer: str, module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        if not arguments:
            return output
        self.ran[layer] = None
        if layer not in self._noises:
            return output
        x = arguments[0]
        with torch.autocast(x.device.type, enabled=False):
            noise = self._noises[layer] or _noise(layer, module, x, self._hessians.get(layer), self._unseen)
            self._noises[layer] = noise
            error = x.float() @ noise.down.to(x.device) @ (noise.up.to(x.device) * self._strength)
        return error.add_(output).to(output.dtype)


def _squared_error(outputs: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    pairs = zip(outputs, reference, strict=True)
    return sum(float(((got.float() - wanted).norm() / wanted.float().norm()).square()) for got, wanted in pairs)


def measure(
    layers: Mapping[str, Any], hessians: Mapping[str, Tensor], run: Run, progress: Callable[[int, int], None],
    unseen: float = 0.0,
) -> dict[str, float]:  # fmt: skip
    """For each Linear layer that runs: the squared relative error of an output, over that of the layer's weight.

    `hessians` are the sums of x xᵀ of the layers that GPTQ will round, and `unseen` is the share of real inputs that
    they miss. `run` is called at most `MOST_RUNS` times, and `progress` hears how many of all runs are done. The
    result is empty if an output was not finite.
    """
    disturbance = _Disturbance(hessians, unseen)
    with contextlib.ExitStack() as hooks:
        for layer, module in layers.items():
            hook = torch.compiler.disable(partial(disturbance.hook, layer))
            hooks.enter_context(module.register_forward_hook(hook))
        reference = run()

        sizes = {layer: layers[layer].out_features * layers[layer].in_features for layer in disturbance.ran}
        groups, totals = [*bands(sizes), *roles(sizes)], list[tuple[Group, float]]()

        def squared_error(group: Group, strength: float) -> float:
            disturbance.choose(group, strength)
            return _squared_error(run(), reference) / len(reference)

        floor = squared_error(list(sizes), _FAINT)
        for group in groups:
            progress(2 + len(totals), 2 + len(groups))
            share = sum(sizes[layer] for layer in group) / sum(sizes.values())
            error = squared_error(group, strength := min(_STRENGTH / math.sqrt(share), _STRONGEST))
            totals.append((group, max(error - floor, error * _LEAST_SIGNAL) / strength**2))
    return spread(sizes, totals) if all(math.isfinite(total) for _, total in totals) else {}
