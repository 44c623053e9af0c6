"""W6A8: a nibble and two top bits for each weight, which stand for code - 32."""

from __future__ import annotations

from typing import ClassVar

from .planes import EvenPlanes


class W6A8(EvenPlanes):
    name = "w6a8_int8"
    option = "w6a8"
    bits = 6
    typical_errors: ClassVar = {16: 0.0197, 32: 0.0226, 64: 0.0249}
    most_error = 0.05
    oldest_comfyui = (0, 38, 0)
