"""ComfyUI's weight patches, read as terms and scales: which of them can run beside a packed weight, and how."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import comfy.lora
import torch
from torch import Tensor

from ...ops.tensor.change import Change, block_of
from ...ops.tensor.terms import Kronecker, Term, hadamard, kronecker, of_matrix

# Above this, a LoHa or LoKr written out at low rank takes a large share of its layer's memory and time.
MAX_EXPANDED_RANK = 256

_META = torch.device("meta")


class Patch(NamedTuple):
    """An item of `ModelPatcher.patches[key]`."""

    strength: float
    value: Any  # an adapter, or a tuple such as ("diff", (tensor,))
    strength_model: float = 1.0
    offset: tuple[int, int, int] | None = None  # dimension, start and length of the slice that it changes
    function: Callable[[Tensor], Tensor] | None = None


def target_key(target: Any) -> str:
    """The weight that an item of `add_patches` is for. A slice of one is (key, offset[, function])."""
    return target if isinstance(target, str) else target[0]


def same_patches(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(
        p[1] is q[1] and (p[0], *p[2:]) == (q[0], *q[2:]) for p, q in zip(a, b, strict=True)
    )


def _is_thin(rank: int, shape: Sequence[int]) -> bool:
    return rank <= min(MAX_EXPANDED_RANK, min(shape) // 4)


def _lora(up: Tensor, down: Tensor, alpha: float | None, *_: Any) -> Term:
    if up.shape[1] != len(down):
        raise RuntimeError("the ranks differ")
    return Term(up.flatten(1), down.flatten(1), 1.0 if alpha is None else alpha / max(len(down), 1))


def _loha(up1: Tensor, down1: Tensor, alpha: float | None, up2: Tensor, down2: Tensor, *_: Any) -> Term:
    return hadamard(_lora(up1, down1, alpha), _lora(up2, down2, None))


def _lokr(
    whole1: Tensor | None, whole2: Tensor | None, alpha: float | None,
    up1: Tensor, down1: Tensor, up2: Tensor, down2: Tensor, *_: Any,
) -> Term | Kronecker:  # fmt: skip
    # Alpha goes over the rank of the last factor that has one.
    outer = _lora(up1, down1, None if whole2 is None else alpha) if whole1 is None else of_matrix(whole1)
    inner = _lora(up2, down2, alpha) if whole2 is None else of_matrix(whole2.flatten(1))
    if _is_thin(outer.rank * inner.rank, [a * b for a, b in zip(outer.shape, inner.shape, strict=True)]):
        return kronecker(outer, inner)
    return Kronecker(outer.dense(), inner.dense() if whole2 is None else whole2.flatten(1))


class _Form(NamedTuple):
    title: str
    term: Callable[..., Term | Kronecker]  # of the adapter's `weights`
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


def dora_scale(value: Any) -> Tensor | None:
    form = _FORMS.get(getattr(value, "name", ""))
    return value.weights[form.dora] if form else None


def without_dora(value: Any) -> Any:
    if dora_scale(value) is None:
        return value
    weights = [None if index == _FORMS[value.name].dora else item for index, item in enumerate(value.weights)]
    return type(value)(value.loaded_keys, tuple(weights))


def _only_scales(patch: Patch) -> bool:
    """The attention multiply nodes, and a merge's ratio of 1, add nothing to the weight."""
    value = patch.value
    return not patch.strength and (isinstance(value, list) or (isinstance(value, tuple) and len(value) == 1))


def only_its_ratio(patch: Patch) -> Patch:
    """What is left of a patch that does not fit: ComfyUI scales the weight before it finds that out."""
    return patch._replace(strength=0.0, value=(None,))


def term_of(patch: Patch, device: torch.device = _META) -> Term | Kronecker | None:
    """At strength 1. On the meta device, it only has its sizes."""
    if _only_scales(patch):
        return None
    weights = [item.to(device) if isinstance(item, Tensor) else item for item in patch.value.weights]
    dimension, start, _ = patch.offset or (0, 0, 0)
    row, column = (0, start) if dimension else (start, 0)
    return _FORMS[patch.value.name].term(*weights)._replace(row=row, column=column)


def _target(patch: Patch, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(patch.offset[2] if patch.offset and patch.offset[0] == i else size for i, size in enumerate(shape))


def fits(patch: Patch, shape: Sequence[int]) -> bool:
    """False where the patch is plainly for a weight of another shape."""
    target, value = _target(patch, shape), patch.value
    if _plain_form(value):
        try:
            term = term_of(patch)
        except (RuntimeError, AttributeError, IndexError):  # its tensors do not fit each other
            return False
        return term is not None and math.prod(term.shape) == math.prod(target)
    if (name := getattr(value, "name", "")) in ("oft", "boft"):
        return math.prod(value.weights[0].shape[-3:-1]) == target[0]
    if name == "glora":  # files have its two matrices in either order
        first, second = (matrix.flatten(1).shape for matrix in value.weights[2:4])
        return math.prod(target) in (first[0] * second[1], second[0] * first[1])
    is_diff = isinstance(value, tuple) and len(value) == 2 and value[0] == "diff" and len(value[1]) == 1
    return not is_diff or value[1][0].shape == target


def why_merged(patch: Patch, shape: Sequence[int]) -> str:
    """Why a patch that `fits` a Linear of `shape` cannot be a branch. Empty if it can."""
    value, (rows, columns) = patch.value, _target(patch, shape)
    if isinstance(value, (tuple, list)):
        return "" if _only_scales(patch) else "full weights"
    if not (form := _plain_form(value)):
        return "a new shape or a Tucker core" if value.name in _FORMS else value.name.upper()
    term, magnitude = term_of(patch), dora_scale(value)
    if patch.function or term is None or term.shape != (rows, columns):
        return "a rearranged weight"
    if magnitude is not None and magnitude.shape not in ((rows, 1), (1, columns)):
        return "a DoRA scale of an unusual shape"
    if value.name == "loha" and isinstance(term, Term) and not _is_thin(term.rank, shape):
        return f"{form.title} of high rank"
    return ""


def dora_axis(patch: Patch, term: Term | Kronecker) -> int | None:
    """0 if it scales rows, 1 if columns, and None if it is no DoRA."""
    magnitude = dora_scale(patch.value)
    return None if magnitude is None else int(len(magnitude) != term.shape[0])


def _dora_factors(change: Change, patch: Patch, term: Term | Kronecker, axis: int) -> Tensor:
    """What DoRA multiplies the rows or columns by. They are read off ComfyUI's own result, whichever norm it takes."""
    before = change.dense()[block_of(term)]
    direction = before + term.dense()
    after = comfy.lora.calculate_weight([Patch(1.0, patch.value)], before, "DoRA")
    return (after * direction).sum(dim=1 - axis) / direction.square_().sum(dim=1 - axis).clamp_(min=1e-30)


def add_to(change: Change, patch: Patch) -> None:
    """Do to `change` what ComfyUI would do to the weight."""
    if patch.strength_model != 1:
        dimension, start, length = patch.offset or (0, 0, change.weight.shape[0])
        change.scale(dimension, start, change.ones(dimension)[:length] * patch.strength_model)
    if (term := term_of(patch, change.device)) is None:
        return

    if (axis := dora_axis(patch, term)) is not None:
        scales = [change.ones(i)[: term.shape[i]] for i in (0, 1)]
        scales[axis] = _dora_factors(change, patch, term, axis)
        change.scale_block(block_of(term), axis, 1 + patch.strength * (scales[axis] - 1))
        term = term.scaled(*scales)

    if isinstance(term, Term):
        change.terms.append(term._replace(scale=term.scale * patch.strength))
    else:
        change.terms.append(term._replace(outer=term.outer * patch.strength))
