"""Find a model's blocks by their shape."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from ...host import compat
from ...layers.linear import W6A8Linear

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LAYERS_OF_AN_EXPERT = 3


def _layers_in(module: nn.Module) -> list[nn.Module]:
    return list(filter(compat.is_linear, module.modules()))


def _list_members(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost within it that have several layers."""
    for child in module.children():
        if isinstance(module, _LISTS) and not isinstance(child, _LISTS) and len(_layers_in(child)) > 1:
            yield child
        else:
            yield from _list_members(child)


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """A block is a member of a list that has several layers, one of them packed, and that holds no list of blocks.

    Its lists of feed-forward experts do not count.
    """
    for member in _list_members(module):
        if any(len(_layers_in(inner)) > _LAYERS_OF_AN_EXPERT for inner in _list_members(member)):
            yield from blocks_of(member)
        elif any(type(layer) is W6A8Linear for layer in _layers_in(member)):
            yield member
