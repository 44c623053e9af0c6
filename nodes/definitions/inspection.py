"""The node that tells what is in a model, and which kernels ran it."""

from __future__ import annotations

import uuid
from collections import Counter
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor
from torch import nn

from ...ops.convert.record import Record
from ...ops.errors import W6A8Error, printable
from ...ops.formats import MARKER, Format, parse_marker
from ...ops.layer_names import match_layers
from ...ops.planning.options import Options
from ...ops.planning.plan import LayerPlan
from ...ops.planning.planner import make_plan, size_range
from ...ops.reports import advice, format_comparison, report, report_file
from ...ops.sources.base import Source
from ...ops.tensor import layout
from ..host import card, compat, fit, notices
from ..host.model_source import source_and_origin
from ..layers.base import PackedLayer
from ..layers.kinds import kind_of
from . import common
from .quantizers import compute_dtype

_SLOW = ("eager", "dequantized")
_NO_REPORT = "none"
_WIDTHS = {"float32": 4, "FP8": 1}


def _format(module: Any, dtype: torch.dtype) -> Format:
    if layout.is_packed(module.weight):
        return layout.format_of(module.weight)
    if isinstance(module.weight, QuantizedTensor):
        return Format.from_marker(parse_marker(module.state_dict()[MARKER].numpy().tobytes()))
    return Format.dense(module.weight.dtype if module.weight.dtype.itemsize == 1 else dtype)


def _nbytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def _history(patcher: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    """The rows of these layers in the report from when they were quantized, if that was in this graph."""
    best: dict[str, Any] = {}
    for earlier in patcher.get_attachment(common.REPORTS) or []:
        rows = {row["layer"]: row for row in earlier["layers"]}
        names = match_layers(shapes, {layer: row["shape"] for layer, row in rows.items()})
        best = max(best, {name: rows[layer] for name, layer in names.items()}, key=len)
    return best


def _rows(
    patcher: Any, prefix: str, network: nn.Module, source: Source, reasons: dict[str, str]
) -> list[dict[str, Any]]:
    modules: dict[str, Any] = {
        name: module
        for name, module in network.named_modules()
        if (compat.is_linear(module) and module.weight is not None) or kind_of(module)
    }
    history, rows = _history(patcher, {name: module.weight.shape for name, module in modules.items()}), []
    parts, made = source.by_layer(), source.record or Record()
    width = _WIDTHS.get(made.source_precision, 2)  # without a record: models are published in 16 bits
    for name, module in modules.items():
        held, then = _format(module, parts[name]["weight"].spec.dtype), history.get(name, {})
        packed = isinstance(module.weight, QuantizedTensor)
        size = sum(entry.source_bytes for part, entry in parts[name].items() if part != "bias")
        before = then["bytes_before"] if then.get("quantized") else width * module.weight.numel() if packed else size
        reason = then.get("reason") or ("quantized in its file" if packed else reasons.get(name, ""))
        row = report.layer_row(
            LayerPlan(name, tuple(module.weight.shape), None, reason), held, before, size, made, packed
        )
        calls = dict(module.calls.most_common()) if isinstance(module, PackedLayer) else None
        backend = "ComfyUI" if calls is None else ", ".join(calls) or "not run yet"
        layer = prefix.removeprefix("diffusion_model.") + name
        rows.append(row | {"layer": layer, "label": held.label, "backend": backend, "calls": calls})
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


def _backend(rows: list[dict[str, Any]], gpu: dict[str, Any]) -> dict[str, Any]:
    ran: Counter[str] = Counter()
    for row in rows:
        ran.update(row["calls"] or {})
    causes = []
    if "eager" in ran or (not ran and gpu["backends"] == ["eager"]):
        declined = "; ".join(f"{name}: {why}" for name, why in gpu["declined"].items())
        causes.append(declined or "the console says why the faster kernels were turned down")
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


def _formats(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row["label"]] += row["bytes"]
    counts = Counter(row["label"] for row in rows)
    return [{"format": label, "layers": counts[label], "bytes": size} for label, size in sizes.most_common()]


def inspect_loaded(subject: Any, rank_formats: bool = False) -> dict[str, Any]:
    patcher = compat.patcher_of(subject)
    if rank_formats:  # only then are weights read; otherwise the model stays where it is
        compat.unload(patcher)
    rows, families, parts, sources, before, in_memory = [], [], [], [], 0, 0
    for prefix, network in compat.networks(patcher):
        source, origin = source_and_origin(patcher, prefix, network)
        size = sum(entry.source_bytes for entry in source.tensors.values())  # as in a file, whatever this device runs
        reasons, found, *sizes = _outlook(source, size)
        own = _rows(patcher, prefix, network, source, reasons)
        estimate = size + sum(row["bytes_before"] - row["bytes"] for row in own)
        before += origin.made.source_bytes if origin.made and origin.whole else estimate
        in_memory += _nbytes(network)
        rows += own
        families += found
        parts.append((size, *sizes))
        sources.append(source)
    if not rows:
        raise common.no_network()
    size, six_bit_size, smallest = map(sum, zip(*parts, strict=True))
    any_layer = next(module for module in patcher.model.modules() if compat.is_linear(module))
    gpu = card.describe(patcher.load_device, torch.float32 if patcher.is_clip else compute_dtype(patcher, any_layer))
    backend, earlier = _backend(rows, gpu), patcher.get_attachment(common.REPORTS) or []
    runnable = [module for module in patcher.model.modules() if kind_of(module)]
    stock = sum(not isinstance(module, PackedLayer) for module in runnable)
    largest = max(zip(parts, sources, strict=True), key=lambda pair: pair[0])[1]
    errors = report.mean_error(rows, False), report.mean_error(rows, True)
    room = fit.room_on(patcher.load_device, fit.need_of_loaded(patcher, largest, None))
    facts = advice.Situation(
        room, min(size, in_memory), min(six_bit_size, in_memory), smallest, bool(runnable),
        errors[0] is not None and errors[1] is None, stock, backend["cause"],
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
        "formats": _formats(rows),
        "backend": backend,
        "card": gpu,
        "recommendation": advice.recommend(facts),
        "checks": checks,
        "layers": rows,
    }
    if rank_formats:
        cancel = comfy.model_management.throw_exception_if_processing_interrupted
        result["ranking"] = format_comparison.rank(largest, common.options_from(), cancel)
    return result | {"summary": report.summary(result)}


def as_text(result: dict[str, Any]) -> str:
    cells = [
        (
            printable(row["layer"]), row["label"], report.human_size(row["bytes"]),
            report.error_of(row), row["backend"], row["reason"],
        )
        for row in result["layers"]
    ]  # fmt: skip
    lines = [result["summary"], *(f"{name}: {text}" for name, text in report.setting(result).items())]
    lines += [f"Failed check, {c['name']}: {c['detail']}" for c in result["checks"] if not c["passed"]]
    lines += [f"Note: {note}" for note in result["notes"]]
    if "ranking" in result:
        lines += ["", report.ranking_table(result["ranking"])]
    return "\n".join([*lines, "", report.columns([("Layer", "Format", "Size", "Error", "Backend", "Reason"), *cells])])


def _save(results: list[dict[str, Any]], kind: str) -> str:
    root = folder_paths.get_output_directory()
    directory, stem, counter, _, _ = folder_paths.get_save_image_path("w6a8_reports/inspect", root)
    path = Path(directory, f"{stem}_{counter:05}_.{kind}")
    report_file.write(path, results)
    return path.relative_to(root).as_posix()


class W6A8Inspect(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = "Connect a model, a text encoder or both."
        return io.Schema(
            node_id="W6A8Inspect",
            search_aliases=['model info', 'layer error', 'which backend'],
            display_name="Inspect (W6A8)",
            category=common.CATEGORY,
            description="Shows each layer's format, size, error and kernel, and what suits this model on this card.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip=either),
                io.Clip.Input("clip", optional=True, tooltip=either),
                common.after_input("The output of a sampler or text encode, to see the kernels that it really ran."),
                io.Boolean.Input(
                    "rank_formats", default=False, optional=True,
                    tooltip="Compare W6A8 with FP8, INT8, NVFP4 and others on these weights. Needs the original model.",
                ),
                io.Combo.Input(
                    "save_report", [_NO_REPORT, "html", "json"], default=_NO_REPORT, optional=True,
                    tooltip="Also write the report to output/w6a8_reports.",
                ),
            ],
            outputs=[io.String.Output("report")],
            is_output_node=True,
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return uuid.uuid4().hex  # what has run changes while the inputs do not

    @classmethod
    @notices.shown
    def execute(
        cls, model: Any = None, clip: Any = None, after: Any = None, rank_formats: bool = False,
        save_report: str = _NO_REPORT,
    ) -> io.NodeOutput:  # fmt: skip
        common.require_input("Inspect (W6A8)", model, clip)
        results = [inspect_loaded(subject, rank_formats) for subject in (model, clip) if subject is not None]
        saved = None if save_report == _NO_REPORT else _save(results, save_report)
        text = "\n\n".join(map(as_text, results)) + (f"\n\nSaved as {saved}" if saved else "")
        of_files = [result["record"] for result in results if result["record"] and result["record"]["checksums"]]
        lines = [f"{name}: {value}" for made in of_files for name, value in report.provenance(made).items()]
        return io.NodeOutput(text, ui={"w6a8": [result | {"report_file": saved} for result in results], "text": lines})
