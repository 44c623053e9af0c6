"""What a backend declares about itself. `dispatch` asks nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .types import ACTIVATIONS, BITS, Call, DispatchKey, Run

ALL_FUSIONS = frozenset({*ACTIVATIONS, "prefix", "residual", "branch"})


class Kernel(NamedTuple):
    """One way to run linear layers."""

    bind: Callable[[Call], Run]  # it is asked only for what the rest of this declares
    fuses: frozenset[str] = frozenset()  # of ALL_FUSIONS. `unfused` does the others in torch
    bits: tuple[int, ...] = BITS
    rotations: tuple[int, ...] | None = None  # None: all that its backend accepts
    float_scales: bool = True
    timed_rows: float = math.inf  # it is made for no more rows than this, and is the last resort above
    joins: bool = False  # whether layers that share an input and have no branch take one GEMM
    suits: Callable[[Call], bool] = lambda call: True
    writes_once: Callable[[Call], bool] = lambda call: False  # only its last launch writes, so a failure writes nothing

    def reads(self, key: DispatchKey) -> bool:
        """Whether it can run weights of this format."""
        rotated = self.rotations is None or key.rotation in self.rotations
        return key.bits in self.bits and rotated and (self.float_scales or not key.float_scales)


class Backend(NamedTuple):
    version: Callable[[DispatchKey], str]  # what verdicts and timings are kept under; or it raises UnavailableError
    linear_kernels: Callable[[DispatchKey], dict[str, Kernel]]
    operations: Mapping[str, Callable[..., Any]]  # any of eager's, with the same signatures
    # For layers of up to so many columns. It returns at once, and leaves the GPU alone.
    start_compiling: Callable[[DispatchKey, int], None] = lambda key, k: None
