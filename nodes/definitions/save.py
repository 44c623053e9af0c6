"""The node that writes a MODEL or CLIP where the loaders find it."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import comfy.model_base
import folder_paths
import torch
from comfy_api.latest import io
from torch import nn

from ...kernels.log import warn_once
from ...ops.convert.batch import STAMP
from ...ops.convert.pipeline import Conversion
from ...ops.errors import W6A8Error
from ...ops.formats import W6A8
from ...ops.sources.base import Entry
from ...ops.tensor import layout
from ..host import compat, text_encoder_names
from ..host.model_source import model_source, settle_copies
from ..lora import bypass
from ..patches.model_patcher import BAKING
from . import common


def _target(folder: str, filename_prefix: str) -> Path:
    root = Path(folder_paths.get_output_directory(), folder)
    root.mkdir(parents=True, exist_ok=True)
    parts = re.split(r"[/\\]", filename_prefix)
    plain = all(part.strip(". ") and len(part) <= 100 and not re.search(r'[:*?"<>|\x00-\x1f]', part) for part in parts)
    if not plain or not root.joinpath(*parts).resolve().is_relative_to(root.resolve()):
        problem = f"{filename_prefix[:60]!r} cannot be a file name in output/{folder}"
        raise W6A8Error(problem, 'Use a name such as flux or mine/flux, with none of : * ? " < > |')
    directory, stem, counter, _, _ = folder_paths.get_save_image_path("/".join(parts), str(root))
    return Path(directory, f"{stem}_{counter:05}_.safetensors")


def _conversion(patcher: Any, prefix: str, network: nn.Module) -> Conversion:
    conversion = common.start_conversion(model_source(patcher, prefix, network), common.options_from())
    layer_plans = conversion.plan.layers
    for index, planned in enumerate(layer_plans):
        # A patched 6-bit layer is quantized again just as it was, whatever the defaults say.
        if conversion.source.tensors[f"{planned.name}.weight"].origin == W6A8:
            warn_once(BAKING)
            layer: Any = network.get_submodule(planned.name)
            layer_plans[index] = dataclasses.replace(planned, format=layout.format_of(layer.weight))
    settle_copies(conversion.source, patcher, prefix, set(conversion.plan.conversions()))
    return conversion


def _write(conversion: Conversion, names: dict[str, str], extras: dict[str, Any], path: Path) -> Path:
    source, plan = conversion.source, conversion.plan
    common.finish(conversion)
    plan.layers = [
        dataclasses.replace(planned, name=names[f"{planned.name}.weight"].removesuffix(".weight"))
        for planned in plan.layers
    ]
    source.tensors = {names[name]: entry for name, entry in source.tensors.items()}
    source.tensors |= {name: Entry.of(tensor) for name, tensor in extras.items()}
    conversion.write(path, {key: value for key, value in source.metadata.items() if key != STAMP})
    return path


def _prediction_markers(patcher: Any) -> dict[str, torch.Tensor]:
    """The tensors by which ComfyUI knows an SDXL finetune that does not predict noise."""
    sampling, kinds = patcher.model.model_sampling, comfy.model_base.ModelType
    if patcher.model.model_type == kinds.V_PREDICTION:
        return {name: torch.empty(0) for name in ("v_pred", "ztsnr") if name == "v_pred" or sampling.zsnr}
    if patcher.model.model_type == kinds.V_PREDICTION_EDM:
        return {f"edm_vpred.{name}": getattr(sampling, name).float() for name in ("sigma_max", "sigma_min")}
    return {}


def save_model(patcher: Any, filename_prefix: str) -> list[Path]:
    compat.unload(patcher)
    ((prefix, network),) = compat.networks(patcher)
    conversion = _conversion(patcher, prefix, network)
    # Bare names: ComfyUI drops everything outside a prefix, the prediction markers too.
    names = {name: name for name in conversion.source.tensors}
    return [_write(conversion, names, _prediction_markers(patcher), _target("diffusion_models", filename_prefix))]


def save_clip(clip: Any, filename_prefix: str) -> list[Path]:
    """One file for each encoder, as the loaders take them."""
    compat.unload(clip.patcher)
    networks, paths = list(compat.networks(clip.patcher)), []
    for prefix, network in networks:
        conversion = _conversion(clip.patcher, prefix, network)
        names = text_encoder_names.file_names(list(conversion.source.tensors))
        tokenizer = {} if conversion.plan.families == ["CLIP"] else clip.tokenizer.state_dict()
        stem = f"{filename_prefix}_{prefix.partition('.')[0]}" if len(networks) > 1 else filename_prefix
        paths.append(_write(conversion, names, tokenizer, _target("clip", stem)))
    return paths


class W6A8Save(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8Save",
            search_aliases=["save model", "save clip", "export 6-bit"],
            display_name="Save W6A8",
            category=common.CATEGORY,
            description="Saves a model to output/diffusion_models and a text encoder to output/clip, where the "
            "loaders find them. LoRAs are merged in. An input that is not 6-bit yet is quantized.",
            inputs=[
                io.String.Input("filename_prefix", default="w6a8", tooltip="The name, to which a counter is added."),
                io.Model.Input("model", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Clip.Input("clip", optional=True, tooltip="Connect a model, a text encoder or both."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, filename_prefix: str = "w6a8", model: Any = None, clip: Any = None) -> io.NodeOutput:
        common.require_input("Save W6A8", model, clip)
        paths = save_model(bypass.as_patches(model), filename_prefix) if model is not None else []
        paths += save_clip(bypass.as_patches(clip), filename_prefix) if clip is not None else []
        root = folder_paths.get_output_directory()
        return io.NodeOutput(ui={"text": [path.relative_to(root).as_posix() for path in paths]})
