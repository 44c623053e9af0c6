"""Bytes between a file or RAM and a CUDA GPU, through a small pinned buffer.

A copy from or to pageable memory holds up the GPU for as long as the CPU takes, page faults included.
"""

from __future__ import annotations

from typing import BinaryIO

import torch
from torch import Tensor

from ...kernels.types import spans

_CHUNK = 8 << 20
_LEAST = 1 << 20  # bytes. Below this, the buffer saves nothing


def is_worthwhile(device: torch.device, nbytes: int) -> bool:
    return device.type == "cuda" and nbytes >= _LEAST


def _buffer() -> Tensor:
    return torch.empty(_CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)  # torch reuses these


def read_into(file: BinaryIO, tensor: Tensor) -> int:
    """Fill a contiguous tensor on the GPU. Returns the bytes that the file had for it."""
    target, buffer, count = tensor.view(-1).view(torch.uint8), _buffer(), 0
    for span in spans(len(target), _CHUNK):
        chunk = buffer[: span.stop - span.start]
        count += file.readinto(chunk.numpy().data)  # type: ignore[attr-defined]
        target[span].copy_(chunk)
    return count


def to_cpu(tensor: Tensor) -> Tensor:
    if not is_worthwhile(tensor.device, tensor.nbytes):
        return tensor.cpu()
    result, buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), _buffer()
    source, target = tensor.reshape(-1).view(torch.uint8), result.view(-1).view(torch.uint8).numpy()
    for span in spans(len(source), _CHUNK):
        target[span] = buffer[: span.stop - span.start].copy_(source[span]).numpy()  # torch would start its threads
    return result
