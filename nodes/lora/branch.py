"""Which of ComfyUI's weight patches can run beside a 6-bit layer, and the branch that they make."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import Fusion
from ...ops.tensor import lowrank
from ...ops.tensor.lowrank import Term

# Above this, a LoHa or LoKr written out as a branch takes a large share of its layer's memory and time.
MAX_EXPANDED_RANK = 256

_META, _CPU = torch.device("meta"), torch.device("cpu")


class Patch(NamedTuple):
    """An item of `ModelPatcher.patches[key]`."""

    strength: float
    value: Any  # an adapter, or a tuple such as ("diff", (tensor,))
    strength_model: float = 1.0
    offset: tuple[int, int, int] | None = None  # dimension, start and length of the slice that it changes
    function: Callable[[Tensor], Tensor] | None = None


def _pair(up: Tensor, down: Tensor, alpha: float | None) -> Term:
    return Term(up.flatten(1), down.flatten(1), 1.0 if alpha is None else alpha / len(down))


def _lora(up: Tensor, down: Tensor, alpha: float | None, *_: Any) -> Term:
    return _pair(up, down, alpha)


def _loha(up1: Tensor, down1: Tensor, alpha: float | None, up2: Tensor, down2: Tensor, *_: Any) -> Term:
    return lowrank.hadamard(_pair(up1, down1, alpha), _pair(up2, down2, None))


def _lokr(
    whole1: Tensor | None, whole2: Tensor | None, alpha: float | None,
    up1: Tensor, down1: Tensor, up2: Tensor, down2: Tensor, *_: Any,
) -> Term:  # fmt: skip
    # Alpha goes over the rank of the last factor that has one.
    left = _pair(up1, down1, None if whole2 is None else alpha) if whole1 is None else lowrank.of_matrix(whole1)
    right = _pair(up2, down2, alpha) if whole2 is None else lowrank.of_matrix(whole2.flatten(1))
    return lowrank.kronecker(left, right)


class _Form(NamedTuple):
    title: str
    term: Callable[..., Term]  # of the adapter's `weights`
    dora: int  # where in `weights` the DoRA scale is
    extras: tuple[int, ...]  # and where Tucker cores and new shapes are


_FORMS = {
    "lora": _Form("LoRA", _lora, 4, (3, 5)),
    "loha": _Form("LoHa", _loha, 7, (5, 6)),
    "lokr": _Form("LoKr", _lokr, 8, (7,)),
}


def _plain_form(value: Any) -> _Form | None:
    form = _FORMS.get(getattr(value, "name", ""))
    return form if form and all(value.weights[index] is None for index in form.extras) else None


def _term(patch: Patch, device: torch.device) -> Term:
    weights = [item.to(device) if isinstance(item, Tensor) else item for item in patch.value.weights]
    term = _FORMS[patch.value.name].term(*weights)
    dimension, start, _ = patch.offset or (0, 0, 0)
    return Term(term.up, term.down, term.scale * patch.strength, *((0, start) if dimension else (start, 0)))


def _target(patch: Patch, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(patch.offset[2] if patch.offset and patch.offset[0] == i else size for i, size in enumerate(shape))


def fits(patch: Patch, shape: Sequence[int]) -> bool:
    """False where the patch is plainly for a weight of another shape."""
    target, value = _target(patch, shape), patch.value
    if _plain_form(value):
        try:
            term = _term(patch, _META)
        except (RuntimeError, AttributeError, IndexError, ZeroDivisionError):  # its tensors do not fit each other
            return False
        return term.up.shape[1] == term.rank and math.prod(term.shape) == math.prod(target)
    return not (isinstance(value, tuple) and value[0] == "diff") or value[1][0].shape == target


def obstacle(patch: Patch, shape: Sequence[int]) -> str:
    """Why a patch cannot be a branch of a Linear of `shape`. Empty if it can."""
    value = patch.value
    if isinstance(value, (tuple, list)):
        return "full weights"
    if not (form := _plain_form(value)):
        return "a new shape or a Tucker core" if value.name in _FORMS else value.name.upper()
    if value.weights[form.dora] is not None:
        return "DoRA"
    if patch.function or patch.strength_model != 1 or not fits(patch, shape):
        return "a rearranged weight"
    term = _term(patch, _META)
    if term.shape != _target(patch, shape):
        return "a rearranged weight"
    if value.name != "lora" and term.rank > min(MAX_EXPANDED_RANK, min(shape) // 4):
        return f"{form.title} of high rank"
    return ""


class Branch:
    """The LoRAs of one layer. It never changes, so clones of a model share it."""

    def __init__(self, patches: Sequence[Patch], shape: Sequence[int], dtype: torch.dtype) -> None:
        self.patches, self.shape, self.dtype = tuple(patches), (shape[0], shape[1]), dtype

    @cached_property
    def rank(self) -> int:
        return lowrank.padded_rank([_term(patch, _META) for patch in self.patches])

    @property
    def nbytes(self) -> int:
        return self.rank * sum(self.shape) * self.dtype.itemsize

    def stacked(self, device: torch.device) -> Fusion:
        return lowrank.stack([_term(patch, device) for patch in self.patches], self.shape, self.dtype, device)

    @cached_property
    def in_ram(self) -> Fusion:
        """Made at the first load, so that the earlier nodes of a chain of LoRAs hold no copies."""
        return self.stacked(_CPU)


def moved(factors: Any, device: torch.device) -> Fusion:
    """A branch's `Fusion` on `device`."""
    return Fusion(down=factors.down.to(device, non_blocking=True), up=factors.up.to(device, non_blocking=True))
