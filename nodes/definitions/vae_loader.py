"""The loader for VAEs that are mostly a transformer. Any other loads as it is."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import folder_paths
import torch
from comfy_api.latest import io
from torch import Tensor

import nodes as comfy_nodes

from ...ops.errors import W6A8Error, errors_at
from ...ops.families import minimax_h3
from ...ops.formats import MARKER
from ...ops.planning import loader_auto
from ...ops.sources import containers
from ...ops.sources.base import Source, group_by_layer
from ...ops.sources.model_kinds import ModelKind, model_kind, vae_kind
from ..host import compat, notices, stand_ins
from ..layers.kinds import in_place_of
from ..loading import conversions, reading, recognition
from ..loading.model_copy import take_over
from ..loading.model_origin import HEADER
from . import common


def _stock_vae(state: dict[str, Tensor], file: reading.Read) -> Any:
    vae = comfy.sd.VAE(sd=state, metadata=file.origin.metadata)
    if vae.first_stage_model is None:
        raise recognition.unrecognised(file.path, "VAE")
    return vae


def _as_it_is(source: Source, vae_name: str) -> Any:
    if source.native:
        return vars(comfy_nodes)["VAELoader"]().load_vae(vae_name)[0]
    state = {name: entry.read() for name, entry in source.tensors.items()}
    source.require_unchanged()
    return comfy.sd.VAE(sd=state, metadata=source.metadata)


def _headers(vae_name: str) -> Source:
    """The file with nothing decoded, and with no kind refused."""
    path = Path(folder_paths.get_full_path_or_raise("vae", vae_name))
    with errors_at(path):
        return containers.read(path)


def _with_layers_put_in(file: reading.Read, source: Source) -> Any:
    """For a VAE in which ComfyUI looks for no quantized layers. It gets zeros for those, which are then replaced."""
    packed = {layer: parts for layer, parts in group_by_layer(file.state.items()).items() if MARKER in parts}
    state, dense = dict(file.state), stand_ins.state_of(source)
    for layer, parts in packed.items():
        parts.pop("bias", None)
        for part in parts:
            del state[f"{layer}.{part}"]
        state[f"{layer}.weight"] = torch.zeros((), dtype=torch.float16).expand(dense[f"{layer}.weight"].shape)

    vae = _stock_vae(state, file)
    compat.unload(vae.patcher)
    modules = dict(vae.first_stage_model.named_modules())
    for layer, parts in packed.items():
        if not isinstance(old := modules.get(layer), torch.nn.Linear) or not compat.is_linear(old):
            problem = "ComfyUI builds no Linear layer of this name that can hold a quantized weight"
            raise W6A8Error(problem, "Name it in keep, or use Load VAE on the original", file=file.path, layer=layer)
        vae.first_stage_model.set_submodule(layer, in_place_of(old, parts, old.bias, vae.vae_dtype, False))
    return vae


class W6A8VAELoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8VAELoader",
            search_aliases=["load vae", "6-bit vae", "minimax vae", "int6"],
            has_intermediate_output=True,
            display_name="Load VAE (W6A8)",
            category=common.CATEGORY,
            description="Loads a transformer VAE, such as MiniMax-H3's, as W6A8, quantizing it while it loads if need "
            "be. Any other VAE loads as it is.",
            inputs=common.loader_inputs(
                io.Combo.Input("vae_name", reading.model_files("vae"), tooltip="The VAE file."),
                *common.FIRST_SETTINGS,
                common.loader_format_input(),
                common.cache_input(),
                shown=("format",),
            ),
            outputs=[io.Vae.Output()],
        )

    @classmethod
    @notices.shown
    def execute(cls, vae_name: str, cache: str = "", **settings: Any) -> io.NodeOutput:
        options, plain = conversions.options_from(in_loader=True, **settings), _headers(vae_name)
        may_be_vae = model_kind(plain) in (ModelKind.CONVOLUTIONAL_VAE, ModelKind.MODEL)
        if may_be_vae and vae_kind(plain) is ModelKind.CONVOLUTIONAL_VAE:
            recognition.require_vae(plain)
            line = "Loaded as it is: a VAE of convolutions has nothing to gain from 6 bits"
            return io.NodeOutput(_as_it_is(plain, vae_name), ui={"text": [line]})

        source = reading.open_model("vae", vae_name, options)
        recognition.require_vae(source)
        job = reading.plan(source, options, loader_auto.for_encoder(source, options), torch.float16)
        file = reading.read(job, common.cache_limit(cache))
        knows_formats = minimax_h3.VAE.name in file.families
        vae = _stock_vae(file.state, file) if knows_formats else _with_layers_put_in(file, source)
        take_over(vae.patcher)
        vae.size = None  # it was counted before the layers changed
        vae.patcher.set_attachments(HEADER, (file.origin,))
        return io.NodeOutput(vae, ui={"text": file.lines})
