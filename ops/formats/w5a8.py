"""W5A8: a nibble and one top bit for each weight, which stand for code - 16."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor

from ...kernels import codec
from .planes import EvenPlanes
from .w6a8 import W6A8


class W5A8(EvenPlanes):
    name = "w5a8_int8"
    option = "w5a8"
    bits = 5
    typical_errors: ClassVar = {16: 0.0386, 32: 0.0442, 64: 0.0488}
    most_error = 0.10
    loads_in_stock = False

    def widened(self) -> W6A8:
        """The format that holds its values exactly, under the same scales."""
        return W6A8(self.group_size, self.rotation, self.weight_only)

    @classmethod
    def widened_codes(cls, weight: Tensor) -> Tensor:
        codes = codec.unpack(weight.flatten(0, -2), cls.bits) + (codec.zero_code(W6A8.bits) - codec.zero_code(cls.bits))
        return codec.pack(codes, W6A8.bits).view(*weight.shape[:-1], -1)
