"""The three loaders. They open finished files, and quantize any other model while they read it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import comfy.sd
import comfy.utils
import folder_paths
from comfy_api.latest import io
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.formats import MARKER
from ...ops.planning.options import Options
from ...ops.reports import report
from ...ops.sources import Source, open_source, shards
from ..host import compat
from ..host.model_copy import take_over
from ..host.model_origin import HEADER, Origin
from ..patches.attention import HOST, attention_input, choose_attention
from . import common


class _Read(NamedTuple):
    path: Path
    state: dict[str, Tensor]
    origin: Origin
    report: dict[str, Any]


def _model_files(folder: str) -> list[str]:
    """ComfyUI's own list, with GGUF files too, and one name for each sharded model."""
    names = {
        name
        for place in folder_paths.get_folder_paths(folder)
        for name in folder_paths.recursive_search(place, excluded_dir_names=[".git"])[0]
    }
    others = [name for name in folder_paths.get_filename_list(folder) if not shards.is_model(name)]
    return sorted([*shards.models_among(names), *others])


def mapped_state(source: Source) -> dict[str, Tensor]:
    """The file mapped, so that dynamic VRAM streams it from the disk, with its markers as the pack has read them."""
    state = comfy.utils.load_torch_file(str(source.files[0]))
    state |= {name: entry.read() for name, entry in source.tensors.items() if name.endswith(f".{MARKER}")}
    source.require_unchanged()
    return state


def _read(folder: str, name: str, options: Options) -> _Read:
    path = Path(folder_paths.get_full_path_or_raise(folder, name))
    source = open_source(path, target=options.format)
    conversion = common.start_conversion(source, options)
    as_it_is = source.native and not conversion.plan.conversions()
    state = mapped_state(source) if as_it_is else dict(conversion.tensors())
    return _Read(path, compat.relabel(state), common.origin_after(conversion), common.finish(conversion))


def _finish(patcher: Any, files: list[_Read], weight_only: bool = False) -> None:
    take_over(patcher, weight_only)
    patcher.set_attachments(HEADER, tuple(file.origin for file in files))
    patcher.set_attachments(common.REPORTS, [file.report for file in files])


def _result(files: list[_Read]) -> dict[str, list[str]]:
    lines = []
    for file in files:
        was_int8 = "INT8 convrot" in file.report["requantized"]
        lines.append(report.summary(file.report) + (". Set format to int8 to load it as it is" if was_int8 else ""))
    return {"text": lines}


def _unknown_model(path: Path) -> W6A8Error:
    return W6A8Error(
        "ComfyUI does not recognise this model", "Update ComfyUI, or use the loader for its kind", file=path
    )


class W6A8ModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = _model_files("diffusion_models")
        return io.Schema(
            node_id="W6A8ModelLoader",
            search_aliases=["load unet", "6-bit model", "int6", "gguf loader"],
            has_intermediate_output=True,
            display_name="Load Diffusion Model (W6A8)",
            category=common.CATEGORY,
            description="Loads a W6A8 diffusion model, or quantizes any other while it loads.",
            inputs=[
                io.Combo.Input("unet_name", files, tooltip="The model file."),
                *common.quantize_inputs(),
                common.format_input(),
                attention_input(),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, unet_name: str, attention: str = HOST, **settings: Any) -> io.NodeOutput:
        file = _read("diffusion_models", unet_name, common.options_from(**settings))
        model = comfy.sd.load_diffusion_model_state_dict(file.state, metadata=file.origin.metadata)
        if model is None:
            raise _unknown_model(file.path)
        _finish(model, [file])
        choose_attention(model, attention)
        return io.NodeOutput(model, ui=_result([file]))


class W6A8TextEncoderLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = _model_files("text_encoders")
        further = "A further file, for models with several text encoders."
        return io.Schema(
            node_id="W6A8TextEncoderLoader",
            search_aliases=["load clip", "dual clip", "6-bit t5", "int6"],
            has_intermediate_output=True,
            display_name="Load Text Encoder (W6A8)",
            category=common.CATEGORY,
            description="Loads one to four text encoders as W6A8, quantizing those that are not yet.",
            inputs=[
                io.Combo.Input("clip_name", files, tooltip="The text encoder file."),
                io.Combo.Input(
                    "type", [kind.name.lower() for kind in comfy.sd.CLIPType], tooltip="The model that it encodes for."
                ),
                *(
                    io.Combo.Input(
                        f"clip_name{i}", [common.NONE, *files], optional=True, advanced=i > 2, tooltip=further
                    )
                    for i in (2, 3, 4)
                ),
                common.weight_only_input(),
                *common.quantize_inputs(),
                common.format_input(),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def execute(
        cls, clip_name: str, type: str, clip_name2: str = common.NONE, clip_name3: str = common.NONE,
        clip_name4: str = common.NONE, weight_only: bool = False, **settings: Any,
    ) -> io.NodeOutput:  # fmt: skip
        options = common.options_from(**settings)
        names = [name for name in (clip_name, clip_name2, clip_name3, clip_name4) if name != common.NONE]
        files = [_read("text_encoders", name, options) for name in names]
        clip = comfy.sd.load_text_encoder_state_dicts(
            [file.state for file in files],
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            clip_type=comfy.sd.CLIPType[type.upper()],
            model_options=compat.text_encoder_options(),
        )
        _finish(clip.patcher, files, weight_only)
        return io.NodeOutput(clip, ui=_result(files))


class W6A8CheckpointLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8CheckpointLoader",
            search_aliases=["load checkpoint", "6-bit checkpoint", "int6"],
            has_intermediate_output=True,
            display_name="Load Checkpoint (W6A8)",
            category=common.CATEGORY,
            description="Loads an all-in-one checkpoint as W6A8, quantizing it while it loads if need be.",
            inputs=[
                io.Combo.Input("ckpt_name", _model_files("checkpoints"), tooltip="The checkpoint."),
                common.weight_only_input(),
                *common.quantize_inputs(),
                common.format_input(),
                attention_input(),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(
        cls, ckpt_name: str, weight_only: bool = False, attention: str = HOST, **settings: Any
    ) -> io.NodeOutput:
        file = _read("checkpoints", ckpt_name, common.options_from(**settings))
        bundled = any(key.endswith(MARKER) and not key.startswith("model.") for key in file.state)
        loaded = comfy.sd.load_state_dict_guess_config(
            file.state,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            te_model_options=compat.text_encoder_options() if bundled else {},
            metadata=file.origin.metadata,
        )
        if loaded is None:
            raise _unknown_model(file.path)
        model, clip, vae = loaded[:3]
        _finish(model, [file])
        choose_attention(model, attention)
        if clip is not None:
            _finish(clip.patcher, [file], weight_only)
        return io.NodeOutput(model, clip, vae, ui=_result([file]))
