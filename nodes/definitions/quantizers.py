"""The nodes that quantize a loaded MODEL or CLIP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import comfy.utils
import torch
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.calibration.stats_file import CalibrationFile
from ...ops.errors import W6A8Error
from ...ops.planning.options import Options
from ...ops.planning.planner import make_plan
from ...ops.reports import report
from ...ops.sizes import parse_size
from ...ops.sources.base import Source, group_by_layer
from ..host import compat, execution_order
from ..host.model_copy import rebuild
from ..host.model_origin import HEADER, Origin
from ..host.model_source import model_source, source_and_origin
from ..host.shared_budget import SharedBudget
from ..layers.kinds import adopted, from_tensors
from ..lora import bypass
from ..patches.attention import HOST, attention_input, choose_attention
from . import calibrate, common


def compute_dtype(patcher: Any, layer: Any) -> torch.dtype:
    if hasattr(patcher.model, "get_dtype_inference"):
        return patcher.model.get_dtype_inference()
    return layer.weight.dtype if layer.weight.dtype.itemsize > 1 else torch.float16


def _sources(patcher: Any, options: Options) -> dict[str, Source]:
    """The networks that have something to quantize, by prefix, from the smallest."""
    sources = {}
    refusal = common.no_network()
    for prefix, network in compat.networks(patcher):
        try:
            source = model_source(patcher, prefix, network, options.format)
            make_plan(source, replace(options, budget=None))
            sources[prefix] = source
        except W6A8Error as error:  # `keep` may cover one of several encoders
            refusal = error
    if not sources:
        raise refusal
    return dict(sorted(sources.items(), key=lambda item: sum(e.spec.nbytes for e in item[1].tensors.values())))


def _round_merged(before: Any, after: Any, sources: dict[str, Source]) -> None:
    """Give what was merged into unquantized tensors the precision that Save will write, so that both run alike."""
    for prefix, source in sources.items():
        for name, entry in source.tensors.items():
            if prefix + name in before.patches and prefix + name not in after.patches:
                merged = comfy.utils.get_attr(after.model, prefix + name)
                if not isinstance(merged, QuantizedTensor):
                    comfy.utils.set_attr_param(after.model, prefix + name, merged.to(entry.spec.dtype).to(merged.dtype))


def quantize_loaded(subject: Any, options: Options, weight_only: bool = False, calibration: str = "") -> Any:
    """`calibration` is a name that was given to the Calibrate node."""
    subject = bypass.as_patches(subject)
    patcher = compat.patcher_of(subject)
    files = calibrate.recorded_files(calibration, patcher) if calibration else {}
    compat.unload(patcher)
    networks, sources = dict(compat.networks(patcher)), _sources(patcher, options)
    shared = None if options.budget is None else SharedBudget(subject, sources, options, options.budget)
    replacements, merged, reports = adopted(patcher.model, weight_only), [], {}
    origins: dict[str, Origin] = {}
    for prefix, source in sources.items():
        network, recorded = networks[prefix], (CalibrationFile.at(files[prefix]),) if prefix in files else ()
        if files and not recorded:
            source.notes.append(
                f"The calibration {calibration!r} has nothing of this encoder: it gets the plain search."
            )
        own = replace(options, budget=shared.share(prefix) if shared else None, calibration=recorded)
        conversion = common.start_conversion(source, own)
        if shared:
            shared.left -= conversion.plan.file_size(source)
        layer_plans = {planned.name: planned for planned in conversion.plan.layers}
        for name, tensors in group_by_layer(conversion.tensors(copies=False)).items():
            old: Any = network.get_submodule(name)
            dtype = compute_dtype(patcher, old)
            replacements[prefix + name] = from_tensors(tensors, layer_plans[name].shape, old.bias, dtype, weight_only)
            merged.append(f"{prefix}{name}.weight")
        conversion.plan.provenance = replace(conversion.plan.provenance, options=options.recorded())  # not its share
        reports[prefix], origins[prefix] = common.finish(conversion), common.origin_after(conversion, chosen=True)
    for prefix in networks.keys() - sources.keys():
        origins[prefix] = replace(source_and_origin(patcher, prefix, networks[prefix])[1], chosen=True)
    result = rebuild(subject, replacements, merged)
    _round_merged(patcher, compat.patcher_of(result), sources)
    compat.patcher_of(result).set_attachments(HEADER, tuple(origins[prefix] for prefix in networks))
    compat.patcher_of(result).set_attachments(common.REPORTS, [reports[p] for p in networks if p in reports])
    if calibration:  # or using the result would change the statistics, and so quantize again at every run
        calibrate.stop_recording(compat.patcher_of(result))
    return result


def _further_inputs() -> list[Any]:
    return [
        io.String.Input(
            "budget", default="", optional=True,
            tooltip="The size to fit in, such as 11GB or 10.5GiB. Each layer then gets from 4 to 16 bits, whatever "
            "gives the least error. Leave your card 2 GB or more for working memory. Empty: one format throughout.",
        ),
        io.String.Input(
            "calibration", default="", optional=True,
            tooltip="The name that you gave to Calibrate (W6A8). Its statistics lower the error at the same size.",
        ),
        common.after_input("Only when Calibrate is in this workflow: the output of the last sampler that it records."),
        common.format_input(),
    ]  # fmt: skip


def _execute(
    node: Any, subject: Any, weight_only: bool = False, budget: str = "", calibration: str = "", after: Any = None,
    **settings: Any,
) -> io.NodeOutput:  # fmt: skip
    options = common.options_from(**settings, budget=parse_size(budget) if budget.strip() else None)
    if (name := calibration.strip()) and node.hidden is not None:
        execution_order.require_recording_done(
            node.hidden.prompt, node.hidden.unique_id, name, compat.patcher_of(subject).is_clip
        )
    result = quantize_loaded(subject, options, weight_only, name)
    reports = compat.patcher_of(result).get_attachment(common.REPORTS)
    return io.NodeOutput(result, ui={"text": ["; ".join(map(report.summary, reports))]})


class W6A8QuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeModel",
            search_aliases=["convert model", "6-bit", "int6", "fit vram"],
            has_intermediate_output=True,
            display_name="Quantize Model (W6A8)",
            category=common.CATEGORY,
            description="Makes a quantized copy of a model. LoRAs on it are merged first, in full precision.",
            inputs=[
                io.Model.Input("model", tooltip="It stays as it is."),
                *common.quantize_inputs(),
                *_further_inputs(),
                attention_input(),
            ],
            outputs=[io.Model.Output()],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, calibration: str | None = "", **rest: Any) -> Any:
        return calibrate.fingerprint(calibration, clip=False)

    @classmethod
    def execute(cls, model: Any, attention: str = HOST, **settings: Any) -> io.NodeOutput:
        output = _execute(cls, model, **settings)
        choose_attention(output.args[0], attention)
        return output


class W6A8QuantizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeTextEncoder",
            search_aliases=["quantize clip", "convert t5", "6-bit", "int6"],
            has_intermediate_output=True,
            display_name="Quantize Text Encoder (W6A8)",
            category=common.CATEGORY,
            description="Makes a quantized copy of a text encoder. LoRAs on it are merged first, in full precision.",
            inputs=[
                io.Clip.Input("clip", tooltip="It stays as it is."),
                common.weight_only_input(),
                *common.quantize_inputs(),
                *_further_inputs(),
            ],
            outputs=[io.Clip.Output()],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, calibration: str | None = "", **rest: Any) -> Any:
        return calibrate.fingerprint(calibration, clip=True)

    @classmethod
    def execute(cls, clip: Any, weight_only: bool = False, **settings: Any) -> io.NodeOutput:
        return _execute(cls, clip, weight_only, **settings)
