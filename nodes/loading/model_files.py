"""A loaded MODEL, CLIP and VAE as the files that Save writes: each by itself, or all as one checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...kernels.log import warn_once
from ...ops.convert.pipeline import Conversion
from ...ops.families.table import identify
from ...ops.files.record import Record
from ...ops.formats import MARKER, Entry, dense_weight
from ...ops.planning.plan import Plan
from ...ops.sources.base import Source, StoredLayer, group_by_layer
from ...ops.sources.sharing import without_unasked_formats
from ..host import compat, sampling_markers, text_encoder_names
from ..patches.model_patcher import BAKING
from . import checkpoint_parts, conversions
from .model_origin import narrowest_type
from .model_source import source_and_origin, with_settled_copies


class ModelFile(NamedTuple):
    source: Source
    plan: Plan

    def conversion(self) -> Conversion:
        return Conversion(self.source, self.plan, conversions.options_from(), conversions.progress_bar())


def _planned(patcher: Any, prefix: str, network: nn.Module, as_it_is: bool = False) -> ModelFile:
    """Only a network for which nobody has chosen formats is quantized."""
    source, _ = source_and_origin(patcher, prefix, network, saving=True, as_it_is=as_it_is)
    source = without_unasked_formats(source)
    plan = conversions.start_conversion(source, conversions.options_from()).plan
    if any(source.tensors[name].patched for name in plan.conversions()):
        warn_once(BAKING)
    made = plan.provenance
    if source.finished and source.record:  # the record stays that of the conversion that chose the formats
        hashes = [] if source.merged_patches else source.record.source_sha256
        made = replace(source.record, merged_patches=made.merged_patches, source_sha256=hashes)
    elif source.finished:  # by another converter, whose options are not known
        made = replace(made, options={})
    return ModelFile(with_settled_copies(source, patcher, prefix, plan.conversions()), replace(plan, provenance=made))


def _layer_names(names: Mapping[str, str]) -> dict[str, str]:
    return {old.removesuffix(".weight"): new.removesuffix(".weight") for old, new in names.items()}


def _with_errors(made: Record, other: Record, layers: Mapping[str, str]) -> Record:
    """`made`, with the errors of `other` added under new names."""
    weight, output = (
        {layers[layer]: error for layer, error in errors.items() if layer in layers}
        for errors in (other.weight_errors, other.output_errors)
    )
    return replace(made, weight_errors=made.weight_errors | weight, output_errors=made.output_errors | output)


def _renamed(file: ModelFile, names: Mapping[str, str], extras: Mapping[str, Tensor]) -> ModelFile:
    """With its tensors under their names in the file, and with those that belong to no network."""
    source, plan, layers = *file, _layer_names(names)
    tensors = {names[name]: entry for name, entry in source.tensors.items()}
    source = replace(
        source,
        tensors=tensors | {name: Entry.of(tensor) for name, tensor in extras.items()},
        stored={layers[layer]: stored for layer, stored in source.stored.items()},
        record=_with_errors(Record(), source.record or Record(), layers),
    )
    return ModelFile(source, replace(plan, layers=[replace(one, name=layers[one.name]) for one in plan.layers]))


def _diffusion_network(patcher: Any) -> ModelFile:
    compat.unload(patcher)
    ((prefix, network),) = compat.networks(patcher)
    return _planned(patcher, prefix, network)


def diffusion_model(patcher: Any) -> ModelFile:
    file = _diffusion_network(patcher)
    beside = patcher.model.state_dict_for_saving({})  # such as Stable Audio's embedders of the duration
    # Bare names: ComfyUI drops everything outside a prefix, the sampling markers too.
    return _renamed(file, {name: name for name in file.source.tensors}, sampling_markers.put_into(beside, patcher))


def text_encoders(clip: Any) -> Iterator[tuple[str, ModelFile]]:
    """One for each encoder, as the loaders take them, with ComfyUI's name for it."""
    compat.unload(clip.patcher)
    for prefix, network in compat.networks(clip.patcher):
        file = _planned(clip.patcher, prefix, network)
        tokenizer = {} if file.plan.families == ["CLIP"] else clip.tokenizer.state_dict()
        source, plan = _renamed(file, text_encoder_names.file_names(list(file.source.tensors)), tokenizer)
        yield prefix.partition(".")[0], ModelFile(checkpoint_parts.with_own_projection(source, clip, network), plan)


def quantized_vae(vae: Any) -> ModelFile:
    compat.unload(vae.patcher)
    source, _ = source_and_origin(vae.patcher, "", vae.first_stage_model, saving=True)
    source = without_unasked_formats(source)
    plan = conversions.start_conversion(source, conversions.options_from()).plan
    return ModelFile(with_settled_copies(source, vae.patcher, "", ()), plan)


def _unpacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for layer, parts in group_by_layer((name, Entry.of(tensor)) for name, tensor in tensors.items()).items():
        if MARKER in parts:
            warn_once("ComfyUI cannot load a quantized CLIP from a checkpoint, so it is saved there in 16 bits.")
            for part in parts.keys() - {"bias"}:
                del tensors[f"{layer}.{part}"]
            tensors[f"{layer}.weight"] = dense_weight(layer, parts).read()
    return tensors


def _bundled(clip: Any) -> tuple[dict[str, Tensor], dict[str, Conversion]]:
    """The state dict of a CLIP, in RAM because ComfyUI joins some weights, and the encoders that stay packed."""
    compat.unload(clip.patcher)
    state, packed = clip.get_sd(), {}
    for prefix, network in compat.networks(clip.patcher):
        is_clip = any(family.name == "CLIP" for family in identify(network.state_dict()).values())
        conversion = _planned(clip.patcher, prefix, network, as_it_is=is_clip).conversion()
        tensors = dict(conversion.tensors())
        state = {name: tensor for name, tensor in state.items() if not name.startswith(prefix)}
        state |= {prefix + name: tensor for name, tensor in (_unpacked(tensors) if is_clip else tensors).items()}
        if not is_clip:
            packed[prefix] = conversion
    return state, packed


def _with_encoder(file: ModelFile, encoder: Conversion, layers: Mapping[str, str]) -> ModelFile:
    """`file` holds the tensors that `encoder` made. This adds their formats and their record."""
    source, plan, made = *file, encoder.plan.record_of(encoder.source, encoder.errors)
    formats = encoder.plan.formats(encoder.source)
    stored = {one.name: StoredLayer(formats[one.name], one.shape) for one in encoder.plan.layers if one.name in formats}
    stored = source.stored | {layers[layer]: kept for layer, kept in stored.items() if layer in layers}
    provenance = replace(plan.provenance, calibration=plan.provenance.calibration + made.calibration)
    return ModelFile(
        replace(source, stored=stored, record=_with_errors(source.record or Record(), made, layers)),
        replace(plan, provenance=provenance, needs_pack=plan.needs_pack or encoder.plan.needs_pack),
    )


def checkpoint(patcher: Any, clip: Any, vae: Any) -> ModelFile:
    """ComfyUI knows each family's names in a checkpoint. It is asked with stand-ins for the diffusion model."""
    vae.throw_exception_if_invalid()
    file = _diffusion_network(patcher)
    stand_ins = {name: torch.empty(0) for name in file.source.tensors}
    encoders, packed = ({}, {}) if clip is None else _bundled(clip)
    decoder = {name: tensor.to(narrowest_type(tensor)) for name, tensor in vae.get_sd().items()}
    # It empties the dicts that it is given.
    state = patcher.model.state_dict_for_saving(dict(stand_ins), dict(encoders) or None, decoder)
    new_names = {id(tensor): name for name, tensor in state.items()}
    names = {name: new_names[id(tensor)] for name, tensor in stand_ins.items()}
    extras = {name: state[name] for name in sorted(state.keys() - names.values())}
    source, plan = _renamed(file, names, sampling_markers.put_into(extras, patcher))
    file = ModelFile(checkpoint_parts.with_vae_config(checkpoint_parts.with_other_parts(source, patcher), vae), plan)
    for prefix, encoder in packed.items():
        held = {name: encoders[prefix + name] for name in encoder.source.tensors}
        layers = _layer_names({name: new_names[id(t)] for name, t in held.items() if id(t) in new_names})
        file = _with_encoder(file, encoder, layers)
    return file
