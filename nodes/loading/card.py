"""What a card can do, and which of the pack's kernels it gets."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch

from ...kernels import dispatch
from ...kernels.types import DispatchKey
from . import fit


def _native_formats(device: torch.device) -> list[str]:
    """The number formats that the card multiplies in hardware. W6A8 and W4A8 run as INT8."""
    manager = comfy.model_management
    if device.type != "cuda":
        return []
    has = {
        "FP16": True,
        "BF16": manager.should_use_bf16(device),
        "INT8": torch.cuda.get_device_capability(device) >= (7, 5)
        if manager.is_nvidia()
        else "triton" in dispatch.survey(DispatchKey(device, torch.float16))[0],
        "FP8": manager.supports_fp8_compute(device),
        "MXFP8": manager.supports_mxfp8_compute(device),
        "NVFP4": manager.supports_nvfp4_compute(device),
    }
    return [name for name, present in has.items() if present]


def describe(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    accepted, declined = dispatch.survey(DispatchKey(device, dtype))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return {
        "name": name,
        "memory": fit.card_memory(device),
        "native": _native_formats(device),
        "backends": list(accepted),
        "declined": declined,
    }
