"""The patches of one packed weight: those that must be merged into it, and the branch that the rest make.

Neither ever changes, so clones of a model share them. Their tensors are made at the first load, so the
earlier nodes of a chain of LoRAs hold no copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import comfy.lora
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ... import kernels
from ...kernels.log import warn_once
from ...kernels.types import MAX_INT8_RANK
from ...ops.errors import W6A8Error
from ...ops.tensor import layout, lowrank
from ...ops.tensor.change import Change, Factors
from ...ops.tensor.kronecker import Kronecker
from ...ops.tensor.lowrank import Term
from . import adapters
from .adapters import Patch


def patched_dense(weight: QuantizedTensor, patches: Sequence[Any], key: str, device: torch.device) -> Tensor:
    """In float32, on `device`."""
    dense = kernels.dequantize(layout.unwrap(weight.to(device)))
    originals = {key: [(dense.clone(), None)]} if any(isinstance(patch[1], tuple) for patch in patches) else None
    return comfy.lora.calculate_weight(patches, dense, key, original_weights=originals)


def merged(weight: QuantizedTensor, patches: Sequence[Any], key: str, device: torch.device) -> QuantizedTensor:
    """`weight` with `patches` in it, in its own format again, in RAM."""
    weight = weight.to(device)
    dense = patched_dense(weight, patches, key, device)
    if dense.shape[1] % layout.unwrap(weight).rotation:
        problem = f"a patch widens it to {dense.shape[1]} columns, which its format cannot hold"
        raise W6A8Error(problem, "Name the layer in `keep`, or quantize after the LoRA", layer=key)
    packed = layout.unwrap(weight.requantize_from_float(dense, stochastic_rounding=comfy.utils.string_to_seed(key)))
    return layout.wrap(packed, weight.dtype).to("cpu")


class Merge:
    """Patches that cannot run beside the weight. They are merged once, wherever the layer is."""

    def __init__(self, key: str, patches: Sequence[Patch], reason: str) -> None:
        self.key, self.patches, self.reason = key, tuple(patches), reason
        self._weight: QuantizedTensor | None = None

    def weight(self, original: QuantizedTensor, device: torch.device) -> QuantizedTensor:
        if self._weight is None:
            warn_once(
                f"layers are merged and quantized again, because of {self.reason}, which adds noise. "
                "To avoid that, merge into the original model and quantize after that."
            )
            self._weight = merged(original, self.patches, self.key, device)
        return self._weight


class Branch:
    def __init__(
        self, key: str, patches: Sequence[Any], weight: QuantizedTensor, earlier: Branch | None = None
    ) -> None:
        """It shares the merge of `earlier`, if that has the same patches."""
        self.key, self.patches = key, tuple(Patch(*patch) for patch in patches)
        self.shape, self.dtype = tuple(weight.shape), weight.dtype
        self.merge: Merge | None = None
        self.beside: list[Patch] = []
        self.misfits = 0

        for index, patch in enumerate(self.patches):
            if not adapters.fits(patch, self.shape):
                self.misfits += 1  # ComfyUI skips these too
            elif reason := adapters.why_merged(patch, self.shape):
                # The earlier ones go with it: a ratio or a rotation acts on them too.
                self.merge, self.beside = Merge(key, self.patches[: index + 1], reason), []
                self.shape = tuple(comfy.lora.calculate_shape(self.merge.patches, weight, key))
            else:
                self.beside.append(patch)

        if (
            self.merge
            and earlier
            and earlier.merge
            and adapters.same_patches(self.merge.patches, earlier.merge.patches)
        ):
            self.merge = earlier.merge
        self._in_ram: Factors | None = None
        self._pinned = False

    @cached_property
    def _terms(self) -> list[Term | Kronecker | None]:
        return [adapters.term_of(patch) for patch in self.beside]

    @property
    def rank(self) -> int:
        return lowrank.padded_rank([term for term in self._terms if isinstance(term, Term)])

    def nbytes(self, device: torch.device) -> int:
        """Without its vectors of scales, so that no strength changes it."""
        elements = self.rank * sum(self.shape)
        elements += sum(term.outer.numel() + term.inner.numel() for term in self._terms if isinstance(term, Kronecker))
        down_int8 = self.rank * self.shape[1] if device.type == "cuda" and self.rank <= MAX_INT8_RANK else 0
        return elements * self.dtype.itemsize + down_int8

    def build(self, weight: QuantizedTensor, device: torch.device) -> None:
        """Make its factors for `weight`, which has the merge in it. The work is done on `device`."""
        if self._in_ram is not None or not self.beside:
            return
        change = Change(weight, device)
        for patch in self.beside:
            adapters.add_to(change, patch)
        self._in_ram = change.factors(self.dtype, quantize_down=device.type == "cuda").map(Tensor.cpu)

    def factors(self, device: torch.device) -> Factors | None:
        """A copy on `device`. None if it has only a merge."""
        return self._in_ram and self._in_ram.map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin(self) -> None:
        """For a branch that crosses the bus at every step: from pageable RAM, each copy would stall the GPU."""
        if self._in_ram and not self._pinned:
            self._in_ram, self._pinned = self._in_ram.map(Tensor.pin_memory), True
