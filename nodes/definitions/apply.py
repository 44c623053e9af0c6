"""The node that puts 6-bit layers onto a model that another loader made."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io
from torch import nn

from ...ops.errors import W6A8Error, counted
from ...ops.formats import INT8, Format, OwnFormat
from ...ops.layer_kinds import is_bank, is_vocabulary
from ...ops.layer_names import match_layers
from ...ops.sources import Source, open_source
from ..host import compat, notices, text_encoder_names
from ..layers.kinds import adopted, dense_shape, in_place_of
from ..layers.likeness import Likeness, likeness
from ..loading import conversions
from ..loading.in_memory import compute_dtype
from ..loading.model_copy import rebuild
from ..loading.model_origin import HEADER, Origin, header_of
from ..lora import bypass
from ..patches.attention import DEFAULT, attention_input, choose_attention
from . import common

_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints")
_SAME_MODEL = "Choose the file made from this model"


def _match(stored: dict[str, tuple[int, ...]], network: nn.Module) -> dict[str, str]:
    """The file's layers that belong to `network`, under whichever prefix fits most shapes."""
    shapes = {name: shape for name, module in network.named_modules() if (shape := dense_shape(module))}
    in_file = text_encoder_names.file_names(list(network.state_dict()))
    names = {in_file[f"{name}.weight"].removesuffix(".weight"): name for name in shapes}
    fitting = match_layers({key: shapes[name] for key, name in names.items()}, stored)
    prefixes = [layer.removesuffix(key) for key, layer in fitting.items() if layer.endswith(key)][:1]
    # Those of another shape too, so that a file of another model is refused and not half applied.
    return {prefix + key: name for prefix in prefixes for key, name in names.items() if prefix + key in stored}


def _runs(layer: str, held: Format) -> bool:
    """The pack has no module for an embedding or a bank that is not rotated."""
    return isinstance(held, OwnFormat) and bool(held.rotation or not (is_vocabulary(layer) or is_bank(layer)))


def _file_layers(source: Source, patcher: Any, weight_only: bool) -> dict[str, nn.Module]:
    stored = {layer: held.shape for layer, held in source.stored.items() if _runs(layer, held.format)}
    if not stored:
        raise W6A8Error(
            "it has no layers of 3 to 6 bits or INT8", "Choose a W6A8 file, or use a quantize node", file=source.name
        )
    parts, layers = source.by_layer(), dict[str, nn.Module]()

    def from_file(layer: str, old: Any) -> nn.Module:
        tensors = {part: entry.read() for part, entry in parts[layer].items()}
        bias = tensors.pop("bias", getattr(old, "bias", None))
        return in_place_of(old, tensors, bias, compute_dtype(patcher, old), weight_only)

    for prefix, network in compat.networks(patcher):
        names = _match(stored, network)
        replaced = {layer: network.get_submodule(name) for layer, name in names.items()}
        for layer, old in replaced.items():
            if dense_shape(old) != stored[layer]:
                problem = f"it is {stored[layer]} in the file and {dense_shape(old)} in the model"
                raise W6A8Error(problem, _SAME_MODEL, file=source.name, layer=layer)
        _require_same_model(source, likeness(replaced, from_file))
        layers |= {prefix + names[layer]: from_file(layer, old) for layer, old in replaced.items()}
    return layers


def _require_same_model(source: Source, found: Likeness | None) -> None:
    if found is None:
        return
    if found.is_another_model:
        problem = "it was made from another model, which has the same layers as the input but other weights"
        raise W6A8Error(problem, f"{_SAME_MODEL}, or load this file with a W6A8 loader", file=source.name)
    if found.is_finetune:
        notices.warn(
            f"the weights of {Path(source.name).name} are {found.distance:.0%} from the input's, as a finetune's are. "
            "The file's run in its quantized layers, and the input's in all others. "
            "For the file's model alone, load it with a W6A8 loader."
        )


def _origin(source: Source | None, patcher: Any) -> tuple[Origin, ...]:
    inputs = header_of(patcher)
    if source is None:
        return tuple(replace(origin, layers={}) for origin in inputs)
    specs = {name: entry.spec for name, entry in source.tensors.items()}
    applied = Origin(source.file_name, source.metadata, specs, source.record, path=Path(source.name))
    if len(inputs) != 1:
        return (applied,)
    # The network was built by the input's file, which also holds the other parts of a checkpoint.
    built_by = {key: value for key, value in inputs[0].metadata.items() if key == "config"}
    return (replace(applied, metadata=source.metadata | built_by, path=inputs[0].path or applied.path),)


class W6A8Apply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = [f"{folder}/{name}" for folder in _FOLDERS for name in folder_paths.get_filename_list(folder)]
        return io.Schema(
            node_id="W6A8Apply",
            search_aliases=["6-bit kernels", "speed up w6a8", "Apply (W6A8)", "int6"],
            has_intermediate_output=True,
            display_name="Apply W6A8",
            category=common.CATEGORY,
            description="Puts the quantized layers of a W6A8 file onto a loaded model or text encoder. "
            "With no file, moves the W6A8, W4A8 and INT8 layers that a stock loader made onto the pack's kernels.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Clip.Input("clip", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Combo.Input("file", [common.NONE, *files], optional=True, tooltip="A W6A8 file of the same model."),
                common.weight_only_input(),
                attention_input(),
            ],
            outputs=[io.Model.Output(), io.Clip.Output()],
        )

    @classmethod
    @notices.shown
    def execute(
        cls,
        model: Any = None,
        clip: Any = None,
        file: str = common.NONE,
        weight_only: bool = False,
        attention: str = DEFAULT,
    ) -> io.NodeOutput:
        common.require_input("Apply W6A8", model, clip)
        source = (
            None
            if file == common.NONE
            else open_source(Path(folder_paths.get_full_path_or_raise(*file.split("/", 1))), target=INT8.option)
        )
        if source:
            conversions.require_sound(source.files)
        results, count = [], 0
        for subject in (model, clip):
            layers: dict[str, nn.Module] = {}
            if subject is not None:
                conversions.require_readable(subject)
                patcher = compat.patcher_of(unbypassed := bypass.as_patches(subject))
                compat.unload(patcher)
                dense_activations = weight_only and subject is clip
                layers = _file_layers(source, patcher, dense_activations) if source else {}
                if layers or not source:
                    layers = adopted(patcher.model, dense_activations) | layers
            results.append(rebuild(unbypassed, layers) if layers else subject)
            count += len(layers)
            if layers:
                compat.patcher_of(results[-1]).set_attachments(HEADER, _origin(source, patcher))
                compat.patcher_of(results[-1]).remove_attachments(conversions.REPORTS)
        if results[0] is model and results[1] is clip:
            if source:
                raise W6A8Error("none of its layers fits the input", _SAME_MODEL, file=source.name)
            raise W6A8Error(
                "the input has no W6A8, W4A8 or INT8 convrot layers", "Choose a W6A8 file, or use a quantize node"
            )
        if results[0] is not model:
            choose_attention(results[0], attention)
        what = counted(count, "quantized layer") + (f" of {Path(source.name).name}" if source else "")
        whose = ["Those layers have the file's weights. All other weights are the input's."] if source else []
        return io.NodeOutput(*results, ui={"text": [f"On the pack's kernels: {what}.", *whose]})
