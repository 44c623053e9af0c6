"""Everything that Inspect says of one MODEL or CLIP, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from torch import nn

from ...ops.errors import W6A8Error
from ...ops.planning.options import Options
from ...ops.planning.planner import make_plan, size_range
from ...ops.reports import advice, format_comparison, report
from ...ops.sources.base import Source
from ..host import compat
from ..layers.base import PackedLayer
from ..layers.kinds import kind_of
from ..loading import card, conversions, fit
from ..loading.in_memory import compute_dtype
from ..loading.model_source import source_and_origin
from ..patches.attention_report import attention_report
from . import layers, loras, running
from .timing import LayerTimes


def _nbytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def _outlook(source: Source, size: int) -> tuple[dict[str, str], list[str], int, int]:
    """Why each layer is not quantized, the families, and the size at 6 bits and at the least."""
    try:
        plan = make_plan(source, Options())
    except W6A8Error:  # nothing in it can be quantized
        return {}, [], size, size
    reasons = {planned.name: "not quantized yet" if planned.format else planned.reason for planned in plan.layers}
    six_bit = sum(spec.nbytes for spec in plan.specs(source).values()) if plan.conversions() else size
    return reasons, plan.families, six_bit, size_range(source, Options())[0]


def _how_it_runs(patcher: Any, backend: dict[str, Any], is_packed: bool) -> dict[str, Any]:
    if patcher.is_clip or not is_packed:
        return {}
    attention = attention_report(patcher)
    milliseconds = attention["ms"].get(attention["choice"])
    return {
        "fusion": running.fusion(patcher, bool(backend["ran"])),
        "attention": attention | {"seconds": milliseconds and milliseconds / 1e3},
    }


def inspect_loaded(
    subject: Any, rank_formats: bool = False, after: Any = None, lora_files: Sequence[str] = ()
) -> dict[str, Any]:
    """`after` may be the LATENT that it made. `lora_files` are those that the workflow puts on it, in order."""
    patcher = compat.patcher_of(subject)
    if rank_formats:  # only then are weights read; otherwise the model stays where it is
        compat.unload(patcher)
    times = LayerTimes(patcher.load_device)
    rows, families, parts, sources, before, in_memory = [], [], [], [], 0, 0
    for prefix, network in compat.networks(patcher):
        source, origin = source_and_origin(patcher, prefix, network)
        size = sum(entry.source_bytes for entry in source.tensors.values())  # as in a file, whatever this device runs
        reasons, found, *sizes = _outlook(source, size)
        own = layers.layer_rows(patcher, prefix, network, source, reasons, times)
        estimate = size + sum(row["bytes_before"] - row["bytes"] for row in own)
        before += origin.made.source_bytes if origin.made and origin.whole else estimate
        in_memory += _nbytes(network)
        rows += own
        families += found
        parts.append((size, *sizes))
        sources.append(source)
    if not rows:
        raise conversions.no_network()
    size, six_bit_size, smallest = map(sum, zip(*parts, strict=True))
    any_layer = next(module for module in patcher.model.modules() if compat.is_linear(module))
    gpu = card.describe(patcher.load_device, torch.float32 if patcher.is_clip else compute_dtype(patcher, any_layer))
    backend, earlier = running.backend(rows, gpu), patcher.get_attachment(conversions.REPORTS) or []
    runnable = [module for module in patcher.model.modules() if kind_of(module)]
    stock = sum(not isinstance(module, PackedLayer) for module in runnable)
    largest = max(zip(parts, sources, strict=True), key=lambda pair: pair[0])[1]
    errors = report.mean_error(rows, False), report.mean_error(rows, True)
    room = fit.room_on(patcher.load_device, fit.need_of_loaded(patcher, largest, fit.size_of(patcher.model, after)))
    facts = advice.Situation(
        room, min(size, in_memory), min(six_bit_size, in_memory), smallest, bool(runnable),
        errors[0] is not None and errors[1] is None, stock, backend["cause"], patcher.is_clip,
    )  # fmt: skip
    checks = [check for made in earlier for check in made["checks"]]
    if backend["ran"]:
        checks.append(report.check("fast kernels", not backend["slow"], backend["cause"] or backend["text"]))
    made = largest.record.summary() if largest.record else None
    result = {
        "kind": "inspect",
        "source": "CLIP" if patcher.is_clip else "MODEL",
        "status": "inspected",
        "families": list(dict.fromkeys(families)),
        "notes": list(dict.fromkeys(note for made in earlier for note in made["notes"])),
        "bytes_before": before,
        "bytes": size,
        "mean_error": errors[0],
        "mean_output_error": errors[1],
        "record": made,
        "formats": layers.by_format(rows),
        "backend": backend,
        **_how_it_runs(patcher, backend, stock < len(runnable)),
        "loras": loras.describe(patcher, lora_files),
        "card": gpu,
        "recommendation": advice.recommend(facts),
        "checks": checks,
        "layers": rows,
    }
    if rank_formats:
        cancel = comfy.model_management.throw_exception_if_processing_interrupted
        result["ranking"] = format_comparison.rank(largest, conversions.options_from(), cancel)
    return result | {"summary": report.summary(result)}
