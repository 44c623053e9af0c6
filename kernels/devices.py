"""What torch does not say plainly about a device."""

from __future__ import annotations

import torch


def is_zluda(device: torch.device) -> bool:
    """ZLUDA runs a CUDA torch on an AMD card, and reports capability 8.8 whatever the chip."""
    return device.type == "cuda" and torch.cuda.get_device_name(device).endswith("[ZLUDA]")


def may_lack_tensor_cores(device: torch.device) -> bool:
    """A GTX 16 has the capability of an RTX 20, and emulates its matrix instructions slowly."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (7, 5)


def is_out_of_memory(error: BaseException) -> bool:
    """Apple's backend, cuBLAS and the driver each say so with a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "ALLOC_FAILED"))
    return said or isinstance(error, torch.OutOfMemoryError)


def free_memory(device: torch.device) -> int:
    """What torch can still take. Past it, Windows spills to system RAM instead of raising."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
