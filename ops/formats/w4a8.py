"""W4A8: 4-bit indices into a codebook of 16 levels, under the same scales as W6A8."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout
from torch import Tensor

from ...kernels import codec, gptq
from ..errors import REDOWNLOAD, W6A8Error
from ..quantize.encoding import Encoded, Task, stochastically, with_feedback
from .base import OwnFormat
from .decoding import BYTES, DENSE, Decoded, LayerTensors, Tensors, as_fp8, by_kitchen
from .entry import Spec

# The levels that suit groups of 16 Gaussian values over their peak, as in comfy-kitchen's W4A8. Files carry them.
_UPPER_LEVELS = (0.052, 0.156, 0.264, 0.378, 0.502, 0.639, 0.795, 0.981)
CODEBOOK = tuple(sorted(sign * level for level in _UPPER_LEVELS for sign in (-1, 1)))


class W4A8(OwnFormat):
    name = "asym_w4a8_int8"
    option = "w4a8"
    label = "W4A8"
    bits = 4
    is_grouped = is_always_rotated = True
    typical_errors: ClassVar = {16: 0.071}
    most_error = 0.16

    def _specs(self, rows: tuple[int, ...], k: int) -> dict[str, Spec]:
        return super()._specs(rows, k) | {"weight_codebook": Spec((16,), torch.float32)}

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        codebook = torch.tensor(CODEBOOK, dtype=torch.float32)
        if task.stochastic:
            options = {"group_size": self.group_size, "codebook": True, "codebook_tensor": codebook.to(task.device)}
            return stochastically(weight, task, self.rotation, AsymW4A8Int8Layout, options)
        grid, pack = partial(gptq.codebook_grid, CODEBOOK), partial(codec.pack, bits=self.bits)
        tensors, error = with_feedback(weight, task, self.group_size, self.rotation, grid, pack)
        return Encoded(tensors | {"weight_codebook": codebook}, error)

    def decode(self, layer: LayerTensors) -> Decoded:
        n, width = layer.take_matrix("weight", *BYTES)
        k = 2 * width
        if self.group_size < 1 or k % self.group_size:
            raise W6A8Error(f"group size {self.group_size} does not divide the {k} columns", REDOWNLOAD)
        self.check_rotation(k)
        layer.take("weight_s_rel", (torch.float8_e4m3fn, torch.uint8, *DENSE), (n, k // self.group_size))
        layer.take("weight_s_channel", DENSE, (n,))
        if layer.has("weight_codebook"):
            layer.take("weight_codebook", DENSE, (16,))
        if layer.has("weight_correction"):
            layer.take("weight_correction", DENSE, (k // self.group_size, n))

        def rows(t: Tensors, span: slice) -> Tensor:
            return by_kitchen(
                AsymW4A8Int8Layout, t["weight"][span].view(torch.int8), k,
                scale=as_fp8(t["weight_s_rel"][span]), s_channel=t["weight_s_channel"][span].float(),
                codebook=t.get("weight_codebook"), group_size=self.group_size, convrot_groupsize=self.rotation,
                correction=t["weight_correction"][:, span] if "weight_correction" in t else None,
            )  # fmt: skip

        return Decoded(self.label, self.bits, (n, k), rows)
