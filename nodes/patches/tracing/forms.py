"""What the patterns know of a tensor: how a kernel would make it from tensors that exist."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...layers.linear import W6A8Linear
from .hints import Step


class Form:
    """Its fields are its operands. Two forms are equal only if they are one object."""


class RowVectors(NamedTuple):
    """A tensor that broadcasts to one vector for each of some equal runs of rows."""

    tensor: Tensor
    runs: tuple[int, ...]  # the axes that number the runs, such as batch and frame


@dataclass(eq=False)
class Product(Form):
    """The output of a packed layer."""

    layer: W6A8Linear
    input: Tensor | Normed | Activated
    shape: torch.Size
    dtype: torch.dtype
    step: Step


@dataclass(eq=False)
class Widened(Form):
    """A 16-bit tensor as float32."""

    source: Tensor | Product


@dataclass(eq=False)
class Copied(Form):
    """A tensor's values in memory of their own."""

    source: Tensor


@dataclass(eq=False)
class Repeated(Form):
    """Each vector of [batch, frames, width], so many times in a row."""

    source: Tensor
    times: int


@dataclass(eq=False)
class OnePlus(Form):
    scale: Tensor | Repeated


@dataclass(eq=False)
class Sigmoid(Form):
    source: Tensor


@dataclass(eq=False)
class RmsStage(Form):
    """Part of an RMSNorm that is written out."""

    source: Tensor | Product
    stage: Literal["squares", "mean", "inverse root"]
    eps: float = 0.0


@dataclass(eq=False)
class Normed(Form):
    """`(norm(source) * weight + bias) * (1 + scale) + shift`."""

    source: Tensor | Product
    kind: str  # one of the kernels' NORMS
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: RowVectors | None = None
    shift: RowVectors | None = None

    @property
    def is_weighted_rms(self) -> bool:
        """What the kernels for RoPE and for a normed residual take."""
        is_bare = self.bias is None and self.scale is None and self.shift is None
        return self.kind == "rms_norm" and self.weight is not None and is_bare


@dataclass(eq=False)
class Activated(Form):
    """A gated activation has one source with both halves, or one for each."""

    act: str  # one of the kernels' ACTIVATIONS
    sources: tuple[Tensor | Product, ...]
    prefix: Tensor | None = None
    gate: Tensor | None = None  # whose sigmoid is a factor


@dataclass(eq=False)
class Gated(Form):
    update: Product | Normed
    gate: RowVectors


class Arranged(NamedTuple):
    """A normed tensor after views. `layout` is on the meta device, and views the contiguous result of the norm."""

    normed: Normed
    layout: Tensor


@dataclass(eq=False)
class Joined(Form):
    """The queries or keys of several streams of tokens, one after another."""

    streams: tuple[Arranged, ...]
    axis: int


def parts_of(operand: object) -> Iterator[Tensor | Product]:
    """Every tensor that it is made from, and every layer's output on the way."""
    if isinstance(operand, (Tensor, Product)):
        yield operand
    if isinstance(operand, Product):
        yield from parts_of(operand.input)
    elif isinstance(operand, (Form, tuple)):
        for field in operand if isinstance(operand, tuple) else vars(operand).values():
            if field is not None:
                yield from parts_of(field)


def memory_of(tensor: Tensor) -> int:
    """It is the same for all views of a tensor."""
    with torch._C.DisableTorchFunction():  # a recording refuses any other code that asks for an address
        return tensor.untyped_storage().data_ptr()


def address_of(tensor: Tensor) -> int:
    return memory_of(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def is_made_from(operand: object, memory: int) -> bool:
    return any(isinstance(part, Tensor) and memory_of(part) == memory for part in parts_of(operand))
