"""A tensor that is read on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .base import Format

CPU = torch.device("cpu")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Entry:
    spec: Spec
    # Takes the device that the tensor is wanted on. One that gains nothing from that gives it wherever it is.
    load: Callable[[torch.device], Tensor]
    # Set on a dense weight that was decoded: what people call the format that it came from.
    origin: str = ""
    # That format, where it is one of ComfyUI's.
    was: Format | None = None
    # Set on a weight that was packed before a patch changed it, so that it is rounded stochastically.
    patched: bool = False
    # False where the source knows that a 2-D weight is no Linear's, whatever its name suggests.
    linear: bool = True
    # Reads the last element alone, where the container can.
    peek: Callable[[], Tensor] | None = None
    # Set on a tensor that was decoded: its size in the source, over that of `spec`.
    packed_share: float = 1.0
    # Set on a decoded weight whose layer ComfyUI can also load undecoded: its tensors for that, but for the bias.
    as_stored: Mapping[str, Entry] | None = None
    # The safetensors file that holds just this tensor, and its name there, so that a loader may map it.
    place: tuple[Path, str] | None = None

    def read(self, near: torch.device = CPU) -> Tensor:
        return self.load(near)

    @property
    def source_bytes(self) -> int:
        return round(self.spec.nbytes * self.packed_share)

    @property
    def weight_only(self) -> bool:
        """Whether its next format must forbid rounding the layer's activations, as its last one did.

        Its maker ruled out one way of rounding them. On FP8, converters set that on whole models, against a rounding
        with 3 bits of mantissa and no rotation, so it binds only where the format rounds as the pack does.
        """
        return self.was is not None and self.was.weight_only and self.was.is_own

    @classmethod
    def of(cls, tensor: Tensor) -> Entry:
        return cls(Spec(tuple(tensor.shape), tensor.dtype), lambda near: tensor)

    @classmethod
    def of_bytes(cls, data: bytes) -> Entry:
        return cls.of(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def then(self, change: Callable[[Tensor], Tensor], spec: Spec | None = None) -> Entry:
        """This tensor after `change`, whose result has `spec` if its shape or type is another."""
        changed = replace(self, peek=None, as_stored=None, place=None)
        return replace(changed, spec=spec or self.spec, load=lambda near: change(self.read(near)))
