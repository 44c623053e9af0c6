"""The node that writes a MODEL, a CLIP or an all-in-one checkpoint where the loaders find it."""

from __future__ import annotations

import weakref
from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import comfyui_version
import folder_paths
from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.files import record
from ..host import compat, notices, output_names, unsaved
from ..layers.base import PackedLayer
from ..loading import checkpoint_parts, conversions, model_files
from ..lora import bypass
from . import common

_PREFIX_HELP = "The name, to which a counter is added. It may hold folders, and variables such as %date:yyyy-MM-dd%."
_LOADERS = {
    "diffusion_models": "Load Diffusion Model",
    "clip": "Load Text Encoder",
    "checkpoints": "Load Checkpoint",
    "vae": "Load VAE",
}


class _Saved(NamedTuple):
    path: Path
    advice: str  # on how to load it


class _Run(NamedTuple):
    """One whose result ComfyUI may still have cached."""

    filename_prefix: str
    inputs: list[weakref.ref[Any] | None]
    files: list[_Saved]

    def had(self, filename_prefix: str, inputs: tuple[Any, ...]) -> bool:
        pairs = zip(self.inputs, inputs, strict=True)
        same = all(held is None if given is None else held and held() is given for held, given in pairs)
        return same and filename_prefix == self.filename_prefix


_runs: list[_Run] = []  # whose files were all there when last looked for
_losses: Counter[str] = Counter()  # by filename_prefix: how often a run's file has gone


def _forget_lost_runs() -> None:
    for lost in [run for run in _runs if not all(file.path.exists() for file in run.files)]:
        _runs.remove(lost)
        _losses[lost.filename_prefix] += 1


def _write(file: model_files.ModelFile, folder: str, name: str) -> _Saved:
    path, conversion = output_names.next_model_path(folder, name), file.conversion()
    oldest = conversion.write(path).oldest_comfyui
    conversions.finish(conversion)
    stock = "The stock loader does not open it."
    if oldest:
        stock = f"The stock loader opens it from ComfyUI {oldest} on; this is {comfyui_version.__version__}."
    elif bits := [held.bits for held in file.plan.formats(file.source).values() if not held.loads_in_stock]:
        stock = f"Only this pack opens it: no release of ComfyUI is known to load its {max(bits)}-bit layers."
    left_out = record.note_on_the_rest(conversion.source.metadata)
    return _Saved(path, f"Load {path.name} with {_LOADERS[folder]} (W6A8). {stock} {left_out}".rstrip())


def _is_quantized(vae: Any) -> bool:
    return vae.first_stage_model is not None and any(
        isinstance(module, PackedLayer) for module in vae.first_stage_model.modules()
    )


def _save(filename_prefix: str, model: Any, clip: Any, vae: Any) -> list[_Saved]:
    if vae is not None and not _is_quantized(vae):
        apart = clip is not None and checkpoint_parts.has_projection(clip)  # no loader reads it from a checkpoint
        checkpoint = _write(model_files.checkpoint(model, None if apart else clip, vae), "checkpoints", filename_prefix)
        return [checkpoint, *(_save(filename_prefix, None, clip, None) if apart else [])]
    paths = [] if vae is None else [_write(model_files.quantized_vae(vae), "vae", filename_prefix)]
    if model is not None:
        paths.append(_write(model_files.diffusion_model(model), "diffusion_models", filename_prefix))
    if clip is not None:
        several = len(list(compat.networks(clip.patcher))) > 1
        for encoder, file in model_files.text_encoders(clip):
            paths.append(_write(file, "clip", f"{filename_prefix}_{encoder}" if several else filename_prefix))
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
            "loaders find them. With a VAE, it saves one checkpoint to output/checkpoints. LoRAs are merged in. "
            "An input that is not quantized yet gets 6 bits.",
            inputs=[
                io.String.Input("filename_prefix", default="w6a8", tooltip=_PREFIX_HELP),
                io.Model.Input("model", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Clip.Input("clip", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Vae.Input(
                    "vae",
                    optional=True,
                    tooltip="With it, all inputs go into one checkpoint. A quantized VAE gets a file of its own.",
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = None, **inputs: Any) -> int:
        """It changes when a saved file has gone, and only then: every other run would write gigabytes again."""
        _forget_lost_runs()
        return _losses.total() if filename_prefix is None else _losses[filename_prefix]  # None: it is linked

    @classmethod
    @notices.shown
    def execute(
        cls, filename_prefix: str = "w6a8", model: Any = None, clip: Any = None, vae: Any = None
    ) -> io.NodeOutput:
        if vae is None:
            common.require_input("Save W6A8", model, clip)
        elif model is None and not _is_quantized(vae):
            problem = "a VAE that is not quantized is saved only in a checkpoint, with its model"
            raise W6A8Error(problem, "Connect the model too")
        for subject in filter(None, (model, clip, vae if vae and _is_quantized(vae) else None)):
            conversions.require_readable(subject)
        inputs = model, clip, vae
        model, clip = (None if subject is None else bypass.as_patches(subject) for subject in (model, clip))
        for subject in filter(None, (model, clip)):
            unsaved.warn_of_changes(subject)

        # The file that has gone may be an older one, or that of another node with the same prefix.
        _forget_lost_runs()
        files = next((run.files for run in _runs if run.had(filename_prefix, inputs)), None)
        if files is None:
            files = _save(output_names.with_date(filename_prefix, datetime.now()), model, clip, vae)
            _runs.append(_Run(filename_prefix, [subject and weakref.ref(subject) for subject in inputs], files))
        root = folder_paths.get_output_directory()
        return io.NodeOutput(
            ui={
                "text": [file.path.relative_to(root).as_posix() for file in files],
                "advice": [file.advice for file in files],
            }
        )
