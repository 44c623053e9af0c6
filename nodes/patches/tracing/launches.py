"""Run forms on the pack's kernels."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import torch
from torch import Tensor

from ....kernels import Fusion
from ....kernels.torch_ops import PLAIN
from ...layers.feed_forward import token_slices
from ...layers.linear import W6A8Linear
from .forms import Activated, Normed, Product, RowVectors, is_made_from, memory_of
from .hints import Step
from .kernel_calls import feed_forward_in_slices, joined, linear, norm_residual

Input = Tensor | Normed | Activated


class Fused(Enum):
    """What a kernel can take over, in the words of Inspect."""

    NORM = "norms"
    MODULATION = "modulation"
    SHARED_INPUT = "layers that share an input"
    ROPE = "QK norms with RoPE"
    ACTIVATION = "activations"
    GATE = "gates"
    RESIDUAL = "residuals"
    SLICES = "feed-forward parts in slices of tokens"


@dataclass
class _SharedInput:
    act: str
    origin: weakref.ref[object]
    called: dict[str, Step] = field(default_factory=dict)  # the layers that the block has given it to, by name
    needed: set[str] = field(default_factory=set)  # those of them whose output was made as it is
    ahead: dict[W6A8Linear, Tensor] = field(default_factory=dict)  # the outputs of layers that are yet to be called
    input: Input | None = None  # while there are some


def origin_of(input: Input) -> tuple[str, object]:
    """Equal for equal inputs. Each modulation layer of a block takes the SiLU of one vector anew."""
    if isinstance(input, Activated) and input.act == "silu":
        return input.act, input.sources[0]
    return "", input


def side_by_side(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of both, if they are neighbours in a wider tensor."""
    *rows, width = first.shape
    is_next = memory_of(first) == memory_of(second) and second.storage_offset() == first.storage_offset() + width
    if is_next and first.shape == second.shape and first.stride() == second.stride() and first.stride(-1) == 1:
        return first.as_strided((*rows, 2 * width), first.stride())
    return None


def _table(vectors: RowVectors | None) -> Tensor | None:
    """As [runs, width]."""
    if vectors is None:
        return None
    tensor, runs = vectors
    if tensor.numel() != math.prod(runs) * tensor.shape[-1]:
        tensor = tensor.expand(*runs, *tensor.shape[len(runs) :])
    return _rows(tensor)


def _rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.reshape(-1, tensor.shape[-1])


class Launches:
    """Those of one call of a block. `names` has the layers that may run before or after the block calls them."""

    def __init__(self, names: Mapping[W6A8Linear, str]) -> None:
        self.names = names
        self.fused: set[Fused] = set()
        self.restrided: set[int] = set()  # the memory of results whose strides are not those that torch would give
        self._shared: list[_SharedInput] = []

    def real(self, source: Tensor | Product) -> Tensor:
        return self.output(source) if isinstance(source, Product) else source

    def operands(self, input: Input, rows: Sequence[int]) -> tuple[Tensor, Fusion]:
        """What a layer's kernel reads, and the work that it does first."""
        if isinstance(input, Tensor):
            return input, PLAIN
        if isinstance(input, Normed):
            x, scale, shift = self.real(input.source), _table(input.scale), _table(input.shift)
            fusion = Fusion(input.kind, input.weight, input.eps, act_bias=input.bias, scale=scale, shift=shift)
            self.fused.update([Fused.NORM] if scale is None and shift is None else [Fused.NORM, Fused.MODULATION])
        else:
            x, fusion = self.hidden(input), Fusion(input.act, prefix=input.prefix, scale=_rows(input.gate))
            self.fused.add(Fused.ACTIVATION)
        return (x if x.shape[:-1] == rows else x.reshape(*rows, x.shape[-1])), fusion

    def hidden(self, activated: Activated) -> Tensor:
        """What the activation is taken of."""
        first = activated.sources[0]
        if isinstance(first, Product):
            ups = _layers_of(activated)
            if len(ups) > 1:
                self.fused.add(Fused.SHARED_INPUT)
            return joined(ups, *self.operands(first.input, first.shape[:-1]))

        parts = [self.real(source) for source in activated.sources]
        both = side_by_side(*parts) if len(parts) == 2 else parts[0]
        return torch.cat(parts, dim=-1) if both is None else both

    def slices(self, product: Product) -> list[slice]:
        """Of its tokens, if it ends a feed-forward part that is too large to run whole."""
        activated = product.input
        if not isinstance(activated, Activated) or activated.prefix is not None:
            return []
        if not isinstance(up := activated.sources[0], Product):
            return []
        slices = token_slices(up.shape[:-1].numel(), up.dtype.itemsize, _layers_of(activated))
        return slices if len(slices) > 1 else []

    def run(
        self, product: Product, residual: Tensor | None = None, gate: RowVectors | None = None, in_place: bool = False
    ) -> Tensor:
        """`residual + gate * product`."""
        after = PLAIN
        if residual is not None:
            after = Fusion(residual=residual.reshape(product.shape), residual_scale=_table(gate), in_place=in_place)
            self.fused.update([Fused.RESIDUAL] if gate is None else [Fused.RESIDUAL, Fused.GATE])

        if slices := self.slices(product):
            activated = product.input
            assert isinstance(activated, Activated)
            up = activated.sources[0]
            assert isinstance(up, Product)
            x, before = self.operands(up.input, up.shape[:-1])
            self.fused.update([Fused.ACTIVATION, Fused.SLICES])
            after = after._replace(act=activated.act)
            result = feed_forward_in_slices(_layers_of(activated), product.layer, x, before, after, slices)
            return result.view(product.shape)

        x, fusion = self.operands(product.input, product.shape[:-1])
        if residual is not None:
            fusion = fusion._replace(residual=after.residual, residual_scale=after.residual_scale, in_place=in_place)
        return linear(product.layer, x, fusion)

    def add_normed(self, normed: Normed, residual: Tensor, gate: RowVectors | None) -> Tensor:
        """`residual + gate * normed`."""
        assert normed.weight is not None
        source = normed.source  # the kernel writes over it
        update = self.output(source) if isinstance(source, Product) else source.clone()
        self.fused.update([Fused.NORM, Fused.RESIDUAL] if gate is None else [Fused.NORM, Fused.RESIDUAL, Fused.GATE])
        return norm_residual(update.reshape(residual.shape), normed.weight, normed.eps, residual, _table(gate))

    def _shared_input(self, input: Input) -> _SharedInput:
        act, origin = origin_of(input)
        for shared in reversed(self._shared):
            if shared.origin() is origin and shared.act == act:
                return shared
        self._shared.append(shared := _SharedInput(act, weakref.ref(origin)))
        return shared

    def note_call(self, product: Product) -> None:
        self._shared_input(product.input).called[self.names[product.layer]] = product.step

    def output(self, product: Product) -> Tensor:
        """A tensor that nothing else holds. The layers that shared this one's input in earlier calls run with it."""
        layer, shared, siblings = product.layer, self._shared_input(product.input), product.step.siblings
        shared.needed.add(self.names[layer])
        if layer not in shared.ahead:
            coming = [other for other, name in self.names.items() if name in siblings and name not in shared.needed]
            coming = [other for other in coming if other.in_features == layer.in_features]
            if not coming:
                return self.run(product)
            layers = [layer, *coming]
            whole = joined(layers, *self.operands(product.input, product.shape[:-1]))
            outputs = whole.split_with_sizes([other.out_features for other in layers], -1)
            shared.ahead.update(zip(layers, outputs, strict=True))
            shared.input = product.input
            self.restrided.add(memory_of(whole))
            self.fused.add(Fused.SHARED_INPUT)

        output = shared.ahead.pop(layer)
        if not shared.ahead:
            shared.input = None
        return output if output.shape == product.shape else output.reshape(product.shape)

    def before_write(self, memory: int) -> None:
        for shared in self._shared:
            if shared.ahead and is_made_from(shared.input, memory):
                shared.ahead, shared.input = {}, None

    def forget_outputs(self) -> None:
        self._shared.clear()

    def settle(self) -> None:
        """At the block's end, when it is known which outputs it wants."""
        for shared in self._shared:
            needed = {name: step for name, step in shared.called.items() if step.is_wanted or name in shared.needed}
            for step in needed.values():
                step.siblings = tuple(needed)


def _layers_of(activated: Activated) -> list[W6A8Linear]:
    return [source.layer for source in activated.sources if isinstance(source, Product)]
