"""The node that writes a MODEL, a CLIP or an all-in-one checkpoint where the loaders find it."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import comfyui_version
import folder_paths
from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.files import record
from ..host import compat, notices, unsaved
from ..layers.base import PackedLayer
from ..loading import checkpoint_parts, conversions, model_files
from ..lora import bypass
from . import common

# By filename_prefix: the files that cached results name, and how often one of them has gone.
_saved: dict[str, list[Path]] = {}
_losses: Counter[str] = Counter()
_LOADERS = {
    "diffusion_models": "Load Diffusion Model",
    "clip": "Load Text Encoder",
    "checkpoints": "Load Checkpoint",
    "vae": "Load VAE",
}


class _Saved(NamedTuple):
    path: Path
    advice: str  # on how to load it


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


def _write(file: model_files.ModelFile, folder: str, name: str) -> _Saved:
    conversion = file.conversion()
    oldest = conversion.write(path := _target(folder, name)).oldest_comfyui
    conversions.finish(conversion)
    stock = "The stock loader does not open it."
    if oldest:
        stock = f"The stock loader opens it from ComfyUI {oldest} on; this is {comfyui_version.__version__}."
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
                io.String.Input("filename_prefix", default="w6a8", tooltip="The name, to which a counter is added."),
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
        for prefix, paths in _saved.items():
            if not all(path.exists() for path in paths):
                _losses[prefix] += 1
                paths.clear()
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
        model, clip = (None if subject is None else bypass.as_patches(subject) for subject in (model, clip))
        for subject in filter(None, (model, clip)):
            unsaved.warn_of_changes(subject)
        files = _save(filename_prefix, model, clip, vae)
        paths = [file.path for file in files]
        _saved.setdefault(filename_prefix, []).extend(paths)
        root = folder_paths.get_output_directory()
        return io.NodeOutput(
            ui={
                "text": [path.relative_to(root).as_posix() for path in paths],
                "advice": [file.advice for file in files],
            }
        )
