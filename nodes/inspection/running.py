"""How a model has run: on what card, on which kernels, and whether its blocks were fused."""

from __future__ import annotations

from collections import Counter
from typing import Any

import comfy.model_management
import torch

from ...kernels import dispatch
from ...kernels.types import DispatchKey
from ...ops.reports.report import Rows
from ...ops.reports.results import BlockCalls, Card, KernelCalls
from ..loading import fit
from ..patch_switches import why_off

_SLOW = ("eager", "dequantized")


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


def card(device: torch.device, dtype: torch.dtype) -> Card:
    accepted, declined = dispatch.survey(DispatchKey(device, dtype))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return Card(name, fit.card_memory(device), _native_formats(device), list(accepted), declined)


def backend(rows: Rows, gpu: Card) -> KernelCalls:
    ran: Counter[str] = Counter()
    for row in rows:
        ran.update(row.calls or {})
    causes = []
    if "eager" in ran or (not ran and gpu.backends == ["eager"]):
        declined = "; ".join(f"{name}: {why}" for name, why in gpu.declined.items())
        causes.append(declined or "the faster kernels failed their check on this card; Benchmark (W6A8) shows how")
    if "dequantized" in ran:
        causes.append("weights are dequantized at every step, because of weight_only or a patch on an offloaded layer")
    if ran:
        text = ", ".join(f"{name} ({count:,} calls)" for name, count in ran.most_common())
    elif any(row.calls is not None for row in rows):
        text = "no quantized layer has run yet; to see the kernels, connect a sampler to the input 'after'"
    else:
        text = "ComfyUI's own; no layer is on the pack's kernels"
    return KernelCalls(dict(ran.most_common()), any(name in ran for name in _SLOW), "; ".join(causes), text)


def _count(calls: int) -> str:
    return f"{calls:,} block call{'s' * (calls != 1)}"


def fusion(patcher: Any, has_run: bool) -> BlockCalls:
    """Of a MODEL with packed layers."""
    counts = getattr(patcher.model, "w6a8_ledger", None)
    fused, unfused = (counts.fused, dict(counts.unfused.most_common())) if counts else (0, {})
    if fused or unfused:
        parts = [f"{_count(fused)} ran fused."] if fused else []
        parts += [f"{_count(calls)} ran unfused, which is slower, because {why}." for why, calls in unfused.items()]
        text = " ".join(parts)
    elif reason := why_off("fused_blocks"):
        text = f"Blocks are not fused, because the patch fused_blocks is off: {reason}."
    elif not any(getattr(module, "w6a8_block", None) for module in patcher.model.modules()):
        text = "Blocks are not fused, because the pack has no fused form of this model's blocks."
    else:
        text = "Blocks ran unfused, because the model is compiled or being trained." if has_run else ""
    return BlockCalls(fused, unfused, text)
