"""How a model has run: on which kernels, and whether its blocks were fused."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..host.patch_switches import why_off

_SLOW = ("eager", "dequantized")


def backend(rows: list[dict[str, Any]], gpu: dict[str, Any]) -> dict[str, Any]:
    ran: Counter[str] = Counter()
    for row in rows:
        ran.update(row["calls"] or {})
    causes = []
    if "eager" in ran or (not ran and gpu["backends"] == ["eager"]):
        declined = "; ".join(f"{name}: {why}" for name, why in gpu["declined"].items())
        causes.append(declined or "the faster kernels failed their check on this card; Benchmark (W6A8) shows how")
    if "dequantized" in ran:
        causes.append("weights are dequantized at every step, because of weight_only or a patch on an offloaded layer")
    if ran:
        text = ", ".join(f"{name} ({count:,} calls)" for name, count in ran.most_common())
    elif any(row["calls"] is not None for row in rows):
        text = "no quantized layer has run yet; to see the kernels, connect a sampler to the input 'after'"
    else:
        text = "ComfyUI's own; no layer is on the pack's kernels"
    slow = any(name in ran for name in _SLOW)
    return {"ran": dict(ran.most_common()), "slow": slow, "cause": "; ".join(causes), "text": text}


def _count(calls: int) -> str:
    return f"{calls:,} block call{'s' * (calls != 1)}"


def fusion(patcher: Any, has_run: bool) -> dict[str, Any]:
    """Of a MODEL with packed layers. "unfused" counts the calls of blocks by the reason."""
    ledger = getattr(patcher.model, "w6a8_ledger", None)
    fused, unfused = (ledger.fused, dict(ledger.unfused.most_common())) if ledger else (0, {})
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
    return {"fused": fused, "unfused": unfused, "text": text}
