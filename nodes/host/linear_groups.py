"""The groups in which newer ComfyUIs hold layers that share an input: q, k and v, or gate and up.

A group is a `comfy.ops.CombinedLinear`. It is no module, so nothing tells it when one of its `linears` is replaced.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import comfy.ops
from torch import nn

BACK_POINTER = "_combined_linear"  # from a layer to its group


def comfyui_has_groups() -> bool:
    return hasattr(comfy.ops, "CombinedLinear")


def group_of(layer: nn.Module) -> Any:
    return vars(layer).get(BACK_POINTER)


def groups_of(layers: Iterable[nn.Module]) -> list[Any]:
    return list(dict.fromkeys(group for layer in layers if (group := group_of(layer)) is not None))


def regroup(group: Any, successors: Mapping[int, Any]) -> None:
    """Start the group afresh on the `successors` of its layers, which are given by id. Its settings stay."""
    members = tuple(successors.get(id(layer), layer) for layer in group.linears)
    type(group).__init__(group, members)
    for layer in members:
        if hasattr(layer, "_v_signature"):  # the group may have joined their bytes in VRAM, so they must load again
            layer._v_signature = None
