"""A loaded MODEL, CLIP and VAE as conversions that write them: each by itself, or all as one checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.log import warn_once
from ...ops.convert.pipeline import Conversion
from ...ops.families.table import identify
from ...ops.files.record import Record
from ...ops.formats import MARKER, Entry, dense_weight
from ...ops.sources.base import Source, StoredLayer, group_by_layer
from ..host import compat, sampling_markers, text_encoder_names
from ..host.model_origin import narrowest_type
from ..patches.model_patcher import BAKING
from . import checkpoint_parts
from .model_source import settle_copies, source_and_origin

Start = Callable[[Source], Conversion]  # plans a source with the default options


def _conversion(start: Start, patcher: Any, prefix: str, network: nn.Module, as_it_is: bool = False) -> Conversion:
    """Only a network for which nobody has chosen formats is quantized."""
    source, _ = source_and_origin(patcher, prefix, network, saving=True, as_it_is=as_it_is)
    conversion = start(source)
    plan = conversion.plan
    if any(source.tensors[name].patched for name in plan.conversions()):
        warn_once(BAKING)
    if source.finished and source.record:  # the record stays that of the conversion that chose the formats
        merged = plan.provenance.merged_patches
        hashes = [] if source.merged_patches else source.record.source_sha256
        plan.provenance = replace(source.record, merged_patches=merged, source_sha256=hashes)
    elif source.finished:  # by another converter, whose options are not known
        plan.provenance = replace(plan.provenance, options={})
    settle_copies(source, patcher, prefix, set(plan.conversions()))
    return conversion


def _layer_names(names: Mapping[str, str]) -> dict[str, str]:
    return {old.removesuffix(".weight"): new.removesuffix(".weight") for old, new in names.items()}


def _with_errors(made: Record, other: Record, layers: Mapping[str, str]) -> Record:
    """`made`, with the errors of `other` added under new names."""
    weight, output = (
        {layers[layer]: error for layer, error in errors.items() if layer in layers}
        for errors in (other.weight_errors, other.output_errors)
    )
    return replace(made, weight_errors=made.weight_errors | weight, output_errors=made.output_errors | output)


def _as_file(conversion: Conversion, names: Mapping[str, str], extras: Mapping[str, Tensor]) -> Conversion:
    """Give its tensors their names in the file, and add those that belong to no network."""
    source, plan, layers = conversion.source, conversion.plan, _layer_names(names)
    plan.layers = [replace(planned, name=layers[planned.name]) for planned in plan.layers]
    source.stored = {layers[layer]: stored for layer, stored in source.stored.items()}
    source.record = _with_errors(Record(), source.record or Record(), layers)
    source.tensors = {names[name]: entry for name, entry in source.tensors.items()}
    source.tensors |= {name: Entry.of(tensor) for name, tensor in extras.items()}
    return conversion


def _diffusion_network(start: Start, patcher: Any) -> Conversion:
    compat.unload(patcher)
    ((prefix, network),) = compat.networks(patcher)
    return _conversion(start, patcher, prefix, network)


def diffusion_model(start: Start, patcher: Any) -> Conversion:
    conversion = _diffusion_network(start, patcher)
    beside = patcher.model.state_dict_for_saving({})  # such as Stable Audio's embedders of the duration
    # Bare names: ComfyUI drops everything outside a prefix, the sampling markers too.
    names = {name: name for name in conversion.source.tensors}
    return _as_file(conversion, names, sampling_markers.put_into(beside, patcher))


def text_encoders(start: Start, clip: Any) -> Iterator[tuple[str, Conversion]]:
    """One for each encoder, as the loaders take them, with ComfyUI's name for it."""
    compat.unload(clip.patcher)
    for prefix, network in compat.networks(clip.patcher):
        conversion = _conversion(start, clip.patcher, prefix, network)
        names = text_encoder_names.file_names(list(conversion.source.tensors))
        tokenizer = {} if conversion.plan.families == ["CLIP"] else clip.tokenizer.state_dict()
        _as_file(conversion, names, tokenizer)
        checkpoint_parts.add_own_projection(conversion.source, clip, network)
        yield prefix.partition(".")[0], conversion


def _unpacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for layer, parts in group_by_layer((name, Entry.of(tensor)) for name, tensor in tensors.items()).items():
        if MARKER in parts:
            warn_once("ComfyUI cannot load a quantized CLIP from a checkpoint, so it is saved there in 16 bits.")
            for part in parts.keys() - {"bias"}:
                del tensors[f"{layer}.{part}"]
            tensors[f"{layer}.weight"] = dense_weight(layer, parts).read()
    return tensors


def _bundled(start: Start, clip: Any) -> tuple[dict[str, Tensor], dict[str, Conversion]]:
    """The state dict of a CLIP, in RAM because ComfyUI joins some weights, and the encoders that stay packed."""
    compat.unload(clip.patcher)
    state, packed = clip.get_sd(), {}
    for prefix, network in compat.networks(clip.patcher):
        is_clip = any(family.name == "CLIP" for family in identify(network.state_dict()).values())
        conversion = _conversion(start, clip.patcher, prefix, network, as_it_is=is_clip)
        tensors = dict(conversion.tensors())
        state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        state |= {prefix + name: tensor for name, tensor in (_unpacked(tensors) if is_clip else tensors).items()}
        if not is_clip:
            packed[prefix] = conversion
    return state, packed


def checkpoint(start: Start, patcher: Any, clip: Any, vae: Any) -> Conversion:
    """ComfyUI knows each family's names in a checkpoint. It is asked with stand-ins for the diffusion model."""
    vae.throw_exception_if_invalid()
    conversion = _diffusion_network(start, patcher)
    source, plan = conversion.source, conversion.plan
    stand_ins = {name: torch.empty(0) for name in source.tensors}
    encoders, packed = (None, {}) if clip is None else _bundled(start, clip)
    decoder = {name: tensor.to(narrowest_type(tensor)) for name, tensor in vae.get_sd().items()}
    # It empties the dicts that it is given.
    state = patcher.model.state_dict_for_saving(dict(stand_ins), encoders and dict(encoders), decoder)
    new_names = {id(tensor): name for name, tensor in state.items()}
    names = {name: new_names[id(tensor)] for name, tensor in stand_ins.items()}
    extras = {name: state[name] for name in sorted(state.keys() - names.values())}
    _as_file(conversion, names, sampling_markers.put_into(extras, patcher))
    checkpoint_parts.add_other_parts(source, patcher)
    checkpoint_parts.add_vae_config(source, vae)
    for prefix, encoder in packed.items():
        assert encoders and source.record
        held = {name: encoders[prefix + name] for name in encoder.source.tensors}
        layers = _layer_names({name: new_names[id(t)] for name, t in held.items() if id(t) in new_names})
        made = encoder.plan.record_of(encoder.source, encoder.errors)
        stored = encoder.source.stored | {
            planned.name: StoredLayer(chosen, planned.shape) for planned, chosen in encoder.plan.conversions().values()
        }
        source.stored |= {layers[layer]: kept for layer, kept in stored.items() if layer in layers}
        source.record = _with_errors(source.record, made, layers)
        plan.provenance = replace(plan.provenance, calibration=plan.provenance.calibration + made.calibration)
        plan.needs_pack |= encoder.plan.needs_pack
    return conversion
