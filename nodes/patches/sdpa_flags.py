"""Switch torch's attention kernels as `sdpa_kernel` does, in a fraction of its time.

ComfyUI enters that context at every call of attention, and it takes three times as long as the call itself.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..patch_switches import is_on


class _Flags(NamedTuple):
    flash: bool
    cudnn: bool
    efficient: bool
    math: bool
    order: list[int] | None  # None: it is left as it is

    @classmethod
    def now(cls, with_order: bool) -> _Flags:
        order = torch._C._get_sdp_priority_order() if with_order else None
        flash, cudnn = cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled()
        return cls(flash, cudnn, cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(), order)

    def set(self) -> None:
        cuda.enable_flash_sdp(self.flash)
        cuda.enable_cudnn_sdp(self.cudnn)
        cuda.enable_mem_efficient_sdp(self.efficient)
        cuda.enable_math_sdp(self.math)
        if self.order is not None:
            torch._C._set_sdp_priority_order(self.order)


@cache
def _flags_under(backends: tuple[SDPBackend, ...], set_priority: bool) -> _Flags:
    with sdpa_kernel(list(backends), set_priority):
        return _Flags.now(set_priority)


class _Under:
    def __init__(self, flags: _Flags) -> None:
        self._flags = flags

    def __enter__(self) -> None:
        self._before = _Flags.now(self._flags.order is not None)
        self._flags.set()

    def __exit__(self, *error: object) -> None:
        self._before.set()


def quick_sdpa_kernel(
    backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False
) -> contextlib.AbstractContextManager[Any]:
    listed = [backends] if isinstance(backends, SDPBackend) else list(backends)
    if torch.compiler.is_compiling():
        return sdpa_kernel(listed, set_priority=set_priority)
    return _Under(_flags_under(tuple(listed), set_priority))


@contextlib.contextmanager
def quick_in_comfyui() -> Iterator[None]:
    """Around one pass. Without CUDA, ComfyUI has no use for the context."""
    if getattr(comfy.ops, "sdpa_kernel", None) is not sdpa_kernel or not is_on("sdpa_flags"):
        yield
        return
    comfy.ops.sdpa_kernel = quick_sdpa_kernel
    try:
        yield
    finally:
        comfy.ops.sdpa_kernel = sdpa_kernel
