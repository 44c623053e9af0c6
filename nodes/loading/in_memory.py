"""Quantize a loaded MODEL or CLIP into a copy of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.calibration.stats_file import CalibrationFile
from ...ops.errors import Note, W6A8Error
from ...ops.planning.options import Options
from ...ops.planning.planner import make_plan
from ...ops.sources.base import Source, group_by_layer
from ..host import compat
from ..host.progress import Stretch
from ..layers.kinds import adopted, in_place_of
from . import conversions
from .model_copy import rebuild
from .model_origin import HEADER, Origin, origin_of
from .model_source import model_source, source_and_origin
from .shared_budget import SharedBudget


def compute_dtype(patcher: Any, layer: Any) -> torch.dtype:
    if hasattr(patcher.model, "get_dtype_inference"):
        return patcher.model.get_dtype_inference()
    dtype = compat.loaded_dtype(layer, "weight")
    return dtype if dtype.itemsize > 1 else torch.float16


def _nbytes(source: Source) -> int:
    return sum(entry.spec.nbytes for entry in source.tensors.values())


def _sources(patcher: Any, options: Options) -> dict[str, Source]:
    """The networks that have something to quantize, by prefix, from the smallest."""
    sources = {}
    refusal = conversions.no_network()
    for prefix, network in compat.networks(patcher):
        try:
            source = model_source(patcher, prefix, network, options.format)
            make_plan(source, replace(options, budget=None))
            sources[prefix] = source
        except W6A8Error as error:  # `keep` may cover one of several encoders
            refusal = error
    if not sources:
        raise refusal
    return dict(sorted(sources.items(), key=lambda item: _nbytes(item[1])))


def _round_merged(before: Any, after: Any, sources: dict[str, Source]) -> None:
    """Give what was merged into unquantized tensors the precision that Save will write, so that both run alike."""
    for prefix, source in sources.items():
        for name, entry in source.tensors.items():
            if prefix + name in before.patches and prefix + name not in after.patches:
                merged = comfy.utils.get_attr(after.model, prefix + name)
                if not isinstance(merged, QuantizedTensor):
                    comfy.utils.set_attr_param(after.model, prefix + name, merged.to(entry.spec.dtype).to(merged.dtype))


def quantize(
    subject: Any, options: Options, weight_only: bool, files: Mapping[str, Path], progress: Stretch | None = None
) -> Any:
    """`files` hold calibration statistics, by the prefix of their network."""
    patcher = compat.patcher_of(subject)
    compat.unload(patcher)
    networks, sources = dict(compat.networks(patcher)), _sources(patcher, options)
    shared = None if options.budget is None else SharedBudget(subject, sources, options, options.budget)
    replacements, merged, reports = adopted(patcher.model, weight_only), [], {}
    origins: dict[str, Origin] = {}
    stretches = (progress or Stretch()).split(*map(_nbytes, sources.values()))
    for (prefix, source), stretch in zip(sources.items(), stretches, strict=True):
        network, recorded = networks[prefix], (CalibrationFile.at(files[prefix]),) if prefix in files else ()
        if files and not recorded:
            note = Note(f"The calibration has nothing of {prefix.partition('.')[0]}: it gets the plain search.")
            source = replace(source, notes=[*source.notes, note])
        own = replace(options, budget=shared.share(prefix) if shared else None, calibration=recorded)
        conversion = conversions.start_conversion(source, own, stretch)
        if shared:
            shared.left -= conversion.plan.file_size(source)
        for name, tensors in group_by_layer(conversion.tensors(copies=False)).items():
            old: Any = network.get_submodule(name)
            dtype = compute_dtype(patcher, old)
            replacements[prefix + name] = in_place_of(old, tensors, getattr(old, "bias", None), dtype, weight_only)
            merged.append(f"{prefix}{name}.weight")
        reports[prefix] = conversions.finish(conversion)
        origin = conversions.origin_after(conversion, chosen=True)
        if origin.made and origin.made is not source.record:  # it names the whole budget, not this network's share
            origin = replace(origin, made=replace(origin.made, options=options.recorded()))
        origins[prefix] = replace(origin, path=origin_of(patcher, network.state_dict()).path)
    for prefix in networks.keys() - sources.keys():
        origins[prefix] = replace(source_and_origin(patcher, prefix, networks[prefix])[1], chosen=True, layers={})
    result = rebuild(subject, replacements, merged)
    _round_merged(patcher, compat.patcher_of(result), sources)
    compat.patcher_of(result).set_attachments(HEADER, tuple(origins[prefix] for prefix in networks))
    compat.patcher_of(result).set_attachments(conversions.REPORTS, [reports[p] for p in networks if p in reports])
    return result
