"""The three loaders. They open finished files, and quantize any other model while they read it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.sd
from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.planning import loader_auto
from ...ops.planning.options import Options
from ...ops.sources import Source
from ..calibration import at_load
from ..host import notices
from ..loading import building, conversions, fit, ltx_projection, reading, recognition, text_encoder_check
from ..loading.reading import Read, model_files
from ..patches.attention import DEFAULT, attention_input, choose_attention
from . import common

_SHOWN_FOR_MODELS = ("format", "calibrate")


def _read_model(
    folder: str, name: str, runnable: Callable[[Read], list[Any]], budget: str = "", output_size: str = "",
    cache: str = "", **settings: Any,
) -> tuple[Read, dict[str, list[str]]]:  # fmt: skip
    """With what the node shows. `runnable` builds the MODEL, and any CLIP, that `calibrate` runs."""
    options, limit = conversions.options_from(in_loader=True, **settings), common.cache_limit(cache)
    source = reading.open_model(folder, name, options)
    dtype = recognition.require_diffusion_model(source)
    options, fitted = fit.for_model_file(source, options, budget, output_size)
    choice = loader_auto.for_model(source, options, partial(fit.room_for_file, source, output_size))
    (file,) = at_load.read_all([reading.plan(source, options, choice, dtype)], limit, lambda files: runnable(*files))
    return file, {"text": [file.lines[0], *fitted, *file.lines[1:]]}


def _open_encoders(names: list[str], ckpt_name: str, type: str, options: Options) -> tuple[list[Source], list[Source]]:
    """The encoders, and LTX-2's projection if there is one."""
    opened = [reading.open_model("text_encoders", name, options) for name in names if name != common.NONE]
    encoders = [source for source in opened if not ltx_projection.is_second_file(source)]
    seconds = [source for source in opened if ltx_projection.is_second_file(source)]
    for source in encoders:
        recognition.require_text_encoder(source)
    if ckpt_name != common.NONE:
        seconds.append(reading.open_model("checkpoints", ckpt_name, options))
    projections = [ltx_projection.projection_of(source) for source in seconds]

    if projections and (type != "ltxv" or len(encoders) != 1 or len(projections) != 1):
        remedy = "Choose Gemma as clip_name, one checkpoint, and the type ltxv"
        raise W6A8Error("it is the second file of LTX-2's text encoder", remedy, file=projections[0].name)
    is_gemma = any("model.layers.0.post_feedforward_layernorm.weight" in source.tensors for source in encoders)
    if type == "ltxv" and is_gemma and not any(map(ltx_projection.has_projection, encoders + projections)):
        problem = "for LTX-2, Gemma needs the text projection that is in the model's checkpoint"
        raise W6A8Error(problem, "Choose that checkpoint as ckpt_name, an advanced input", file=encoders[0].name)
    text_encoder_check.require_fitting(encoders, comfy.sd.CLIPType[type.upper()], projections)
    return encoders, projections


class W6A8ModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = model_files("diffusion_models")
        return io.Schema(
            node_id="W6A8ModelLoader",
            search_aliases=["load unet", "unet loader", "6-bit model", "int6", "gguf loader", "fit vram"],
            has_intermediate_output=True,
            display_name="Load Diffusion Model (W6A8)",
            category=common.CATEGORY,
            description="Loads any diffusion model in the format that is best for this card, on fast kernels.",
            inputs=common.loader_inputs(
                io.Combo.Input("unet_name", files, tooltip="The model file."),
                *common.FIRST_SETTINGS,
                common.loader_format_input(),
                attention_input(),
                common.budget_input(),
                common.output_size_input(),
                common.cache_input(),
                "calibrate",
                shown=_SHOWN_FOR_MODELS,
            ),
            outputs=[io.Model.Output()],
        )

    @classmethod
    @notices.shown
    def execute(cls, unet_name: str, attention: str = DEFAULT, **settings: Any) -> io.NodeOutput:
        file, result = _read_model(
            "diffusion_models", unet_name, lambda draft: [building.diffusion_model(draft)], **settings
        )
        model = building.diffusion_model(file)
        choose_attention(model, attention)
        return io.NodeOutput(model, ui=result)


class W6A8TextEncoderLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = model_files("text_encoders")
        further = "A further file, for models with several text encoders."
        return io.Schema(
            node_id="W6A8TextEncoderLoader",
            search_aliases=["Load CLIP", "dual clip", "clip loader", "ltx gemma", "6-bit t5", "int6"],
            has_intermediate_output=True,
            display_name="Load Text Encoder (W6A8)",
            category=common.CATEGORY,
            description="Loads one to four text encoders. Those of 16 bits, and GGUF files, become W6A8.",
            inputs=common.loader_inputs(
                io.Combo.Input("clip_name", files, tooltip="The text encoder file."),
                io.Combo.Input(
                    "type", [kind.name.lower() for kind in comfy.sd.CLIPType], tooltip="The model that it encodes for."
                ),
                *(
                    io.Combo.Input(f"clip_name{i}", [common.NONE, *files], optional=True, tooltip=further)
                    for i in (2, 3, 4)
                ),
                common.weight_only_input(),
                *common.FIRST_SETTINGS,
                common.loader_format_input(),
                io.Combo.Input(
                    "ckpt_name", [common.NONE, *model_files("checkpoints")], optional=True,
                    tooltip="Only for LTX-2: its checkpoint, which holds a part of the text encoder.",
                ),
                common.budget_input(),
                common.cache_input(),
                "calibrate",
                shown=("clip_name2",),
            ),
            outputs=[io.Clip.Output()],
        )  # fmt: skip

    @classmethod
    @notices.shown
    def execute(
        cls, clip_name: str, type: str, clip_name2: str = common.NONE, clip_name3: str = common.NONE,
        clip_name4: str = common.NONE, weight_only: bool = False, ckpt_name: str = common.NONE, budget: str = "",
        cache: str = "", **settings: Any,
    ) -> io.NodeOutput:  # fmt: skip
        options, limit = conversions.options_from(in_loader=True, **settings), common.cache_limit(cache)
        encoders, projections = _open_encoders(
            [clip_name, clip_name2, clip_name3, clip_name4], ckpt_name, type, options
        )
        options, fitted = fit.for_text_encoder_files(encoders, options, budget)
        build = partial(building.text_encoder, kind=type, projections=projections, weight_only=weight_only)
        files = at_load.read_all(reading.plan_encoders(encoders, options), limit, lambda drafts: [build(drafts)])
        clip = build(files)
        return io.NodeOutput(clip, ui={"text": [*(line for file in files for line in file.lines), *fitted]})


class W6A8CheckpointLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8CheckpointLoader",
            search_aliases=["load checkpoint", "6-bit checkpoint", "int6"],
            has_intermediate_output=True,
            display_name="Load Checkpoint (W6A8)",
            category=common.CATEGORY,
            description="Loads an all-in-one checkpoint in the formats that are best for this card, on fast kernels.",
            inputs=common.loader_inputs(
                io.Combo.Input("ckpt_name", model_files("checkpoints"), tooltip="The checkpoint."),
                common.weight_only_input(),
                *common.FIRST_SETTINGS,
                common.loader_format_input(),
                attention_input(),
                common.budget_input(),
                common.output_size_input(),
                common.cache_input(),
                "calibrate",
                shown=_SHOWN_FOR_MODELS,
            ),
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    @notices.shown
    def execute(
        cls, ckpt_name: str, weight_only: bool = False, attention: str = DEFAULT, **settings: Any
    ) -> io.NodeOutput:
        build = partial(building.checkpoint, weight_only=weight_only)
        file, result = _read_model("checkpoints", ckpt_name, lambda draft: build(draft).runnable, **settings)
        parts = build(file)
        choose_attention(parts.model, attention)
        return io.NodeOutput(*parts, ui=result)
