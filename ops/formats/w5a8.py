"""W5A8: a nibble and one top bit for each weight, which stand for code - 16."""

from __future__ import annotations

from typing import ClassVar

from .planes import EvenPlanes


class W5A8(EvenPlanes):
    name = "w5a8_int8"
    option = "w5a8"
    bits = 5
    typical_errors: ClassVar = {16: 0.0386, 32: 0.0442, 64: 0.0488}
    most_error = 0.10
    loads_in_stock = False
