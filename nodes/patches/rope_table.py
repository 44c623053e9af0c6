"""Make the table of RoPE rotations for all axes at once.

ComfyUI makes it at every step, axis by axis, in some 45 small launches, while the GPU has nothing else to do.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.flux import layers as flux_layers
from torch import Tensor

from ...kernels.log import warn_once
from ..host import compat


@lru_cache(maxsize=16)
def _frequencies(widths: tuple[int, ...], theta: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The axis of each pair of columns, and its angle for one position along that."""
    axes = torch.tensor([axis for axis, width in enumerate(widths) for _ in range(width // 2)], device="cpu")
    exponents = [-2 * pair / width for width in widths for pair in range(width // 2)]
    with compat.outliving_the_block():
        return axes.to(device), (theta ** torch.tensor(exponents, dtype=torch.float64, device="cpu")).to(device)


def _table(ids: Tensor, widths: tuple[int, ...], theta: float) -> Tensor:
    axes, frequencies = _frequencies(widths, theta, ids.device)
    angles = ids.float().index_select(-1, axes) * frequencies
    cosines, sines = angles.cos().float(), angles.sin().float()
    return torch.stack((cosines, -sines, sines, cosines), dim=-1).view(len(ids), 1, *angles.shape[1:], 2, 2)


class EmbedND(flux_layers.EmbedND):
    """The first table of each kind is ComfyUI's own, and is compared with the pack's."""

    w6a8_verdicts: dict[object, bool]

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        stock = flux_layers.EmbedND.forward
        is_usual = not (args or kwargs or torch.compiler.is_compiling()) and ids.dim() == 3
        is_known = stock is _FORWARD and flux_layers.rope is _ROPE
        if not (is_usual and is_known and comfy.model_management.supports_fp64(ids.device)):
            return stock(self, ids, *args, **kwargs)

        widths = tuple(self.axes_dim[: ids.shape[2]])
        if verdict := self.w6a8_verdicts.get(kind := (widths, self.theta, ids.dtype)):
            return _table(ids, widths, self.theta)
        expected = stock(self, ids)
        if verdict is None and ids.any():
            got = _table(ids, widths, self.theta)
            is_alike = (got.shape, got.dtype) == (expected.shape, expected.dtype)
            self.w6a8_verdicts[kind] = is_alike and torch.allclose(got, expected, rtol=0, atol=1e-6)
            if not self.w6a8_verdicts[kind]:
                warn_once("this ComfyUI makes RoPE tables in another way, so its own, slower code makes them.")
        return expected


_FORWARD, _ROPE = flux_layers.EmbedND.forward, getattr(flux_layers, "rope", None)


def use_one_rope_table(model: Any) -> None:
    for module in model.modules():
        if type(module) is flux_layers.EmbedND:
            module.__class__, module.w6a8_verdicts = EmbedND, {}
