"""Every private part of torch that the kernels call. The public ways cost microseconds of CPU time at each layer.

They are looked up by name, because a torch without CUDA lacks them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _find(name: str, home: object = torch._C) -> Any:
    return getattr(home, name, None)


current_device: Callable[[], int] = _find("_cuda_getDevice")
current_stream: Callable[[int], int] = _find("_cuda_getCurrentRawStream")  # of a device, as a CUstream
allocate: Callable[[int, int], int] = _find("_cuda_cudaCachingAllocator_raw_alloc")  # bytes, for a stream
free: Callable[[int], None] = _find("_cuda_cudaCachingAllocator_raw_delete")
# Takes sizes, strides and a dtype, on the current device. It is what torch.compile's own code allocates with.
empty: Callable[..., torch.Tensor] = _find("_empty_strided_cuda", torch._C._dynamo.guards)
sleep: Callable[[int], None] = _find("_cuda_sleep")  # keeps the GPU busy for so many cycles
