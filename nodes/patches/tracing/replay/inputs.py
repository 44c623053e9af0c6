"""What a call gives a block's code. A replay takes its tensors and modules anew, and all else must be equal."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ....host import compat
from ..forms import memory_of
from .recording import NotRecordableError

PLAIN_VALUES = frozenset(
    (bool, int, float, str, type(None), type(Ellipsis), torch.Size, torch.dtype, torch.device, torch.memory_format)
)

_layout_of = attrgetter("__class__", "shape", "dtype", "device")


class Members:
    """The modules of one block. What happens inside its Linear layers is not recorded."""

    def __init__(self, block: nn.Module) -> None:
        modules: list[Any] = [m for name, m in block.named_modules() if not name.endswith(compat.ATTENTION_SETTING)]
        self.layers = list(filter(compat.is_linear, modules))
        self.widths = hash(tuple((layer.in_features, layer.out_features) for layer in self.layers))
        self._others = [module for module in modules if not compat.is_linear(module)]
        self._with_setting = [module for module in modules if compat.ATTENTION_SETTING in module._modules]

    def attention_settings(self) -> list[Any]:
        """A LoRA may replace them."""
        return [module._modules[compat.ATTENTION_SETTING] for module in self._with_setting]

    def others(self) -> list[nn.Module]:
        return self._others + self.attention_settings() if self._with_setting else self._others


class Inputs:
    """Those of one call. `key` is equal for two calls that differ only in the values of their tensors."""

    def __init__(
        self, members: Members, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.modules, self.options = members.others(), options
        self.classes: list[type] = []  # of the arguments that are objects
        self._tensors: list[Tensor] = []
        self._first_in: dict[int, tuple[int, int]] = {}  # for each memory, the number of a tensor, and its first byte

        tables = chain.from_iterable(map(attrgetter("_parameters", "_buffers"), self.modules))
        entries = list(chain.from_iterable(map(dict.values, tables)))
        self.parameters = [tensor for tensor in entries if tensor is not None]
        layouts = [None if tensor is None else (*_layout_of(tensor), tensor.stride()) for tensor in entries]

        self.key = self._described(args), self._described(kwargs), members.widths, torch.is_grad_enabled(), *layouts
        self.slots = [*self._tensors, *self.parameters, *members.layers, *self.modules, options]

    def _described(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is Tensor:
            return self._layout(value)
        if kind in PLAIN_VALUES:
            return kind, value
        if value is self.options:
            return "options"
        if kind is list or isinstance(value, tuple):
            return kind, *map(self._described, value)
        if kind is dict:
            return kind, *value, *map(self._described, value.values())
        if kind.__module__.startswith("comfy.ldm.") and not callable(value):  # such as a block's modulation
            self.classes.append(kind)
            return kind, self._described(value.__reduce_ex__(2)[2:])  # its attributes, as `copy` finds them
        raise NotRecordableError(f"they are given a {kind.__name__}, which may change")

    def _layout(self, tensor: Tensor) -> Hashable:
        """With its place beside the others, as patterns ask whether two tensors share memory."""
        memory, offset, count = (
            memory_of(tensor),
            int(tensor.storage_offset()) * tensor.element_size(),
            len(self._tensors),
        )
        first, start = self._first_in.setdefault(memory, (count, offset))
        twins = tuple(other is tensor for other in self._tensors) if first < count else ()
        self._tensors.append(tensor)
        place = first, twins, offset - start, (memory + offset) % 16
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, place
