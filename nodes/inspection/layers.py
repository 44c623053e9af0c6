"""The table of a loaded network's layers."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...ops.files.record import Record
from ...ops.formats import MARKER, Dense, Format, from_marker, parse_marker
from ...ops.layer_names import match_layers
from ...ops.planning.plan import LayerPlan
from ...ops.reports import report
from ...ops.sources.base import Source
from ...ops.tensor import layout
from ..layers.base import PackedLayer
from ..layers.kinds import dense_shape
from ..loading import conversions
from .timing import LayerTimes

_WIDTHS = {"float32": 4, "FP8": 1}


def _format(module: Any, dtype: torch.dtype) -> Format:
    if layout.is_packed(module.weight):
        return layout.format_of(module.weight)
    if isinstance(module.weight, QuantizedTensor):
        return from_marker(parse_marker(module.state_dict()[MARKER]))
    return Dense.of(module.weight.dtype if module.weight.dtype.itemsize == 1 else dtype)


def _history(patcher: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    """The rows of these layers in the report from when they were quantized, if that was in this graph."""
    best: dict[str, Any] = {}
    for earlier in patcher.get_attachment(conversions.REPORTS) or []:
        rows = {row["layer"]: row for row in earlier["layers"]}
        names = match_layers(shapes, {layer: row["shape"] for layer, row in rows.items()})
        best = max(best, {name: rows[layer] for name, layer in names.items()}, key=len)
    return best


def layer_rows(
    patcher: Any, prefix: str, network: nn.Module, source: Source, reasons: dict[str, str], times: LayerTimes
) -> list[dict[str, Any]]:
    parts, made = source.by_layer(), source.record or Record()
    modules: dict[str, Any] = {name: m for name, m in network.named_modules() if name in parts and dense_shape(m)}
    history, rows = _history(patcher, {name: dense_shape(module) for name, module in modules.items()}), []
    width = _WIDTHS.get(made.source_precision, 2)  # without a record: models are published in 16 bits
    for name, module in modules.items():
        held, then = _format(module, parts[name]["weight"].spec.dtype), history.get(name, {})
        packed = isinstance(module.weight, QuantizedTensor)
        size = sum(entry.source_bytes for part, entry in parts[name].items() if part != "bias")
        before = then["bytes_before"] if then.get("quantized") else width * module.weight.numel() if packed else size
        reason = then.get("reason") or ("quantized in its file" if packed else reasons.get(name, ""))
        row = report.layer_row(
            LayerPlan(name, dense_shape(module) or (), None, reason), held, before, size, made, packed
        )
        calls = dict(module.calls.most_common()) if isinstance(module, PackedLayer) else None
        backend = "ComfyUI" if calls is None else ", ".join(calls) or "not run yet"
        layer = prefix.removeprefix("diffusion_model.") + name
        rows.append(
            row | {"layer": layer, "label": held.label, "backend": backend, "calls": calls, "seconds": times(module)}
        )
    return rows


def by_format(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row["label"]] += row["bytes"]
    counts = Counter(row["label"] for row in rows)
    return [{"format": label, "layers": counts[label], "bytes": size} for label, size in sizes.most_common()]
