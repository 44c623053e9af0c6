"""Guards make a loader raise if it would take quantized weights for plain ones.

A guard is a norm's weight that is stored with five more dimensions of size 1. No value changes, but torch refuses to
load it, and the pack takes the dimensions off as it reads. `planning/stock_loaders.py` says which files get guards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Mapping, Sequence

import torch
from torch import Tensor

from ..formats import Spec
from .base import Source

_PADDING = (1, 1, 1, 1, 1)  # no model has a tensor of six dimensions


def _is_guard(shape: Sequence[int]) -> bool:
    return tuple(shape[1:]) == _PADDING


def guard_spec(plain: Spec) -> Spec:
    return Spec((*plain.shape, *_PADDING), plain.dtype)


def placed(tensors: Generator[tuple[str, Tensor]], specs: Mapping[str, Spec]) -> Generator[tuple[str, Tensor]]:
    """`tensors` as a file with these `specs` holds them."""
    with contextlib.closing(tensors):
        for name, tensor in tensors:
            yield name, tensor.reshape(specs[name].shape) if _is_guard(specs[name].shape) else tensor


def lifted(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a file, as its model loads it."""
    return {name: tensor.flatten() if _is_guard(tensor.shape) else tensor for name, tensor in state.items()}


def lift(source: Source) -> None:
    for name, entry in source.tensors.items():
        if _is_guard(entry.spec.shape):
            source.tensors[name] = entry.then(torch.flatten, Spec(entry.spec.shape[:1], entry.spec.dtype))
