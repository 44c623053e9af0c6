"""The loader for VAEs that are mostly a transformer."""

from __future__ import annotations

from typing import Any

import comfy.sd
import torch
from comfy_api.latest import io
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.formats import MARKER
from ...ops.planning.families import TRANSFORMER_VAE
from ...ops.sources.base import group_by_layer
from ..host import compat, notices
from ..host.model_copy import take_over
from ..host.model_origin import HEADER
from ..layers.kinds import in_place_of
from . import common, reading


def _stock_vae(state: dict[str, Tensor], file: reading.Read) -> Any:
    vae = comfy.sd.VAE(sd=state, metadata=file.origin.metadata)
    if vae.first_stage_model is None:
        remedy = "Update ComfyUI, or use the loader for its kind"
        raise W6A8Error("ComfyUI does not recognise this VAE", remedy, file=file.path)
    return vae


def _with_layers_put_in(file: reading.Read) -> Any:
    """For a VAE in which ComfyUI looks for no quantized layers. It gets zeros for those, which are then replaced."""
    packed = {layer: parts for layer, parts in group_by_layer(file.state.items()).items() if MARKER in parts}
    shapes = {row["layer"]: row["shape"] for row in file.report["layers"]}
    state = dict(file.state)
    for layer, parts in packed.items():
        parts.pop("bias", None)
        for part in parts:
            del state[f"{layer}.{part}"]
        state[f"{layer}.weight"] = torch.zeros((), dtype=torch.float16).expand(shapes[layer])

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
            "be. Its convolutions stay as they are.",
            inputs=[
                io.Combo.Input("vae_name", reading.model_files("vae"), tooltip="The VAE file."),
                *common.quantize_inputs(),
                common.format_input(),
            ],
            outputs=[io.Vae.Output()],
        )

    @classmethod
    @notices.shown
    def execute(cls, vae_name: str, **settings: Any) -> io.NodeOutput:
        options = common.options_from(**settings)
        file = reading.read(reading.open_model("vae", vae_name, options), options)
        knows_formats = TRANSFORMER_VAE in file.report["families"]
        vae = _stock_vae(file.state, file) if knows_formats else _with_layers_put_in(file)
        take_over(vae.patcher)
        vae.size = None  # it was counted before the layers changed
        vae.patcher.set_attachments(HEADER, (file.origin,))
        return io.NodeOutput(vae, ui={"text": [file.line]})
