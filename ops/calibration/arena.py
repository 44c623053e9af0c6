"""A place for small tensors that are made during a pass and outlive it.

cudaMallocAsync, ComfyUI's allocator, cuts them from the memory of large ones that were just freed, and can then neither
reuse nor give back the rest of that. On Flux.1 they would waste several GB.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 256


class Arena:
    """It cuts tensors from blocks of one size. A block is freed with the last of its tensors."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._unused: dict[torch.device, Tensor] = {}  # the end of the latest block

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes, unused = math.prod(shape) * dtype.itemsize, self._unused.get(device)
        taken = nbytes + -nbytes % _ALIGNMENT
        if unused is None or len(unused) < taken:
            with torch.inference_mode(False):  # so that it can be written in either mode
                unused = torch.empty(max(taken, self._block_bytes), dtype=torch.uint8, device=device)
        self._unused[device] = unused[taken:]
        return unused[:nbytes].view(dtype).view(shape)

    def copy(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """It is contiguous."""
        copy = self.empty(tensor.shape, tensor.dtype, device or tensor.device)
        return copy.copy_(tensor.detach(), non_blocking=copy.is_cuda)
