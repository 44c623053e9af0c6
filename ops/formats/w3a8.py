"""W3A8: 3-bit indices into a codebook of 8 levels. The pack writes it only to merge a LoRA into such a layer."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from ..quantize import codebook
from ..quantize.encoding import Encoded, Task
from .entry import Spec
from .planes import Planes, stored_tensors

# The levels that comfy-kitchen gives any Gaussian weight. A merge must find a layer's old levels again.
_UPPER_LEVELS = (0.109145, 0.336347, 0.594572, 0.923975)
CODEBOOK = tuple(sorted(sign * level for level in _UPPER_LEVELS for sign in (-1, 1)))


class W3A8(Planes):
    name = "w3a8_int8"
    bits = 3
    typical_errors: ClassVar = {16: 0.147}
    most_error = 0.32
    loads_in_stock = False

    def _specs(self, rows: tuple[int, ...], k: int) -> dict[str, Spec]:
        return super()._specs(rows, k) | {"weight_codebook": Spec((len(CODEBOOK),), torch.float32)}

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        levels = torch.tensor(CODEBOOK, dtype=torch.float32)
        packed, error = codebook.quantize(weight, levels, self.group_size, self.rotation, task)
        return Encoded(stored_tensors(packed), float(error))
