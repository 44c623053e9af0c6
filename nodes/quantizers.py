"""The nodes that quantize a loaded MODEL or CLIP."""

from __future__ import annotations

from typing import Any

import torch
from comfy_api.latest import io
from torch import nn

from ..ops.errors import W6A8Error
from ..ops.plan import Options
from . import common, host
from .layer import W6A8Linear, from_tensors, is_six_bit_layer
from .model_source import HEADER, header_of, model_source
from .rebuild import group_by_layer, rebuild


def compute_dtype(patcher: Any, layer: Any) -> torch.dtype:
    if hasattr(patcher.model, "get_dtype_inference"):
        return patcher.model.get_dtype_inference()
    return layer.weight.dtype if layer.weight.dtype.itemsize > 1 else torch.float16


def adopted_layers(patcher: Any, weight_only: bool) -> dict[str, nn.Module]:
    """The pack's module for each layer that is 6-bit already. The patcher must be unloaded."""
    return {
        name: W6A8Linear(module.weight, None if module.bias is None else module.bias.clone(), weight_only)
        for name, module in patcher.model.named_modules()
        if is_six_bit_layer(module)
    }


def quantize_loaded(subject: Any, options: Options, weight_only: bool = False) -> Any:
    patcher = host.patcher_of(subject)
    host.unload(patcher)
    networks = list(host.networks(patcher))
    replacements, merged, reports = adopted_layers(patcher, weight_only), [], []
    refusal = W6A8Error("the input has no network that the pack knows", "Connect a diffusion model or a text encoder")
    for prefix, network in networks:
        try:
            conversion = common.start_conversion(model_source(patcher, prefix, network), options)
        except W6A8Error as error:  # `keep` may cover one of several encoders
            refusal = error
            continue
        fates = {fate.layer: fate for fate in conversion.plan.fates}
        for name, tensors in group_by_layer(conversion.tensors(copies=False)).items():
            old: Any = network.get_submodule(name)
            dtype = compute_dtype(patcher, old)
            replacements[prefix + name] = from_tensors(tensors, fates[name].shape, old.bias, dtype, weight_only)
            merged.append(f"{prefix}{name}.weight")
        reports.append(common.finish(conversion))
    if not reports:
        raise refusal
    result = rebuild(subject, replacements, merged)
    host.patcher_of(result).set_attachments(HEADER, header_of(patcher))
    host.patcher_of(result).set_attachments(common.REPORTS, reports)
    return result


class W6A8QuantizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeModel",
            display_name="Quantize Model (W6A8)",
            category=common.CATEGORY,
            description="Makes a 6-bit copy of a model. LoRAs already on it are merged first, in full precision.",
            inputs=[io.Model.Input("model", tooltip="It stays as it is."), *common.quantize_inputs()],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(quantize_loaded(model, common.options_from(**settings)))


class W6A8QuantizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8QuantizeTextEncoder",
            display_name="Quantize Text Encoder (W6A8)",
            category=common.CATEGORY,
            description="Makes a 6-bit copy of a text encoder. LoRAs on it are merged first, in full precision.",
            inputs=[
                io.Clip.Input("clip", tooltip="It stays as it is."),
                common.weight_only_input(),
                *common.quantize_inputs(),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(cls, clip: Any, weight_only: bool = False, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(quantize_loaded(clip, common.options_from(**settings), weight_only))
