"""Everything that Inspect says of one MODEL or CLIP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...ops.errors import W6A8Error
from ...ops.files.record import Record
from ...ops.formats import MARKER, Dense, Format, from_marker, parse_marker
from ...ops.planning.options import Options
from ...ops.planning.plan import LayerPlan
from ...ops.planning.planner import make_plan, size_range
from ...ops.reports import card_report, format_comparison, report
from ...ops.reports.results import Inspected
from ...ops.sources.base import Source
from ...ops.tensor import layout
from ..host import compat
from ..layers.base import PackedLayer
from ..layers.kinds import dense_shape, kind_of
from ..loading import conversions, fit
from ..loading.in_memory import compute_dtype
from ..loading.model_origin import Origin
from ..loading.model_source import source_and_origin
from ..patches.attention_report import attention_report
from . import loras, running
from .running import LayerTimes

_WIDTHS = {"float32": 4, "FP8": 1}


def _format(module: Any, dtype: torch.dtype) -> Format:
    if layout.is_packed(module.weight):
        return layout.format_of(module.weight)
    if isinstance(module.weight, QuantizedTensor):
        return from_marker(parse_marker(module.state_dict()[MARKER]))
    return Dense.of(module.weight.dtype if module.weight.dtype.itemsize == 1 else dtype)


def _layer_rows(
    prefix: str, network: nn.Module, source: Source, origin: Origin, reasons: dict[str, str], times: LayerTimes
) -> list[report.LayerRow]:
    sizes, made, rows = source.layer_bytes(), source.record or Record(), []
    width = _WIDTHS.get(made.source_precision, 2)  # without a record: models are published in 16 bits
    modules: dict[str, Any] = dict(network.named_modules())
    for name, module in modules.items():
        if name not in sizes or not (shape := dense_shape(module)):
            continue
        packed = isinstance(module.weight, QuantizedTensor)
        unplanned = LayerPlan(name, shape, None, "quantized in its file" if packed else reasons.get(name, ""))
        planned, before = origin.layers.get(name, (unplanned, 0))
        if not planned.format:
            before = width * module.weight.numel() if packed else sizes[name]
        held = _format(module, source.tensors[f"{name}.weight"].spec.dtype)
        row = report.layer_row(replace(unplanned, reason=planned.explanation), held, before, sizes[name], made, packed)

        calls = dict(module.calls.most_common()) if isinstance(module, PackedLayer) else None
        backend = "ComfyUI" if calls is None else ", ".join(calls) or "not run yet"
        layer = prefix.removeprefix("diffusion_model.") + name
        rows.append(replace(row, layer=layer, backend=backend, calls=calls, seconds=times(module)))
    return rows


def _outlook(source: Source, size: int) -> tuple[dict[str, str], list[str], int, int]:
    """Why each layer is not quantized, the families, and the size at 6 bits and at the least."""
    try:
        plan = make_plan(source, Options())
    except W6A8Error:  # nothing in it can be quantized
        return {}, [], size, size
    reasons = {planned.name: "not quantized yet" if planned.format else planned.reason for planned in plan.layers}
    six_bit = sum(spec.nbytes for spec in plan.specs(source).values()) if plan.conversions() else size
    return reasons, plan.families, six_bit, size_range(source, Options())[0]


def _attention(patcher: Any) -> dict[str, Any]:
    attention = attention_report(patcher)
    milliseconds = attention["ms"].get(attention["choice"])
    return attention | {"seconds": milliseconds and milliseconds / 1e3}


def inspect_loaded(subject: Any, name: str, rank_formats: bool, after: Any, lora_files: Sequence[str]) -> Inspected:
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
        own = _layer_rows(prefix, network, source, origin, reasons, times)
        estimate = size + sum(row.bytes_before - row.bytes for row in own)
        before += origin.made.source_bytes if origin.made and origin.whole else estimate
        in_memory += sum(tensor.nbytes for tensor in network.state_dict().values())
        rows += own
        families += found
        parts.append((size, *sizes))
        sources.append(source)
    if not rows:
        raise conversions.no_network()
    size, six_bit_size, smallest = map(sum, zip(*parts, strict=True))
    any_layer = next(module for module in patcher.model.modules() if compat.is_linear(module))
    gpu = running.card(patcher.load_device, torch.float32 if patcher.is_clip else compute_dtype(patcher, any_layer))
    backend, earlier = running.backend(rows, gpu), patcher.get_attachment(conversions.REPORTS) or []
    runnable = [module for module in patcher.model.modules() if kind_of(module)]
    stock = sum(not isinstance(module, PackedLayer) for module in runnable)
    largest = max(zip(parts, sources, strict=True), key=lambda pair: pair[0])[1]
    errors = report.mean_error(rows, False), report.mean_error(rows, True)
    room = fit.room_on(patcher.load_device, fit.need_of_loaded(patcher, largest, fit.size_of(patcher.model, after)))
    facts = card_report.Situation(
        room, min(size, in_memory), min(six_bit_size, in_memory), smallest, bool(runnable),
        errors[0] is not None and errors[1] is None, stock, backend.cause, patcher.is_clip,
    )  # fmt: skip
    checks = [check for made in earlier for check in made.checks]
    if backend.ran:
        checks.append(report.Check("fast kernels", not backend.slow, backend.cause or backend.text))
    notes = list(dict.fromkeys(note for made in earlier for note in made.notes if note.is_warning))
    cancel = comfy.model_management.throw_exception_if_processing_interrupted
    ranking = format_comparison.rank(largest, conversions.options_from(), cancel) if rank_formats else None
    has_blocks = not patcher.is_clip and stock < len(runnable)
    return Inspected(
        source="CLIP" if patcher.is_clip else "MODEL",
        name=name,
        report=report.Report(list(dict.fromkeys(families)), notes, largest.record, before, size, checks, rows, ranking),
        card=gpu,
        backend=backend,
        fusion=running.fusion(patcher, bool(backend.ran)) if has_blocks else None,
        attention=_attention(patcher) if has_blocks else None,
        loras=loras.describe(patcher, lora_files),
        recommendation=card_report.recommend(facts),
    )
