"""The node that loads a LoRA without requantizing."""

from __future__ import annotations

import pickle
from typing import Any

import comfy.utils
import folder_paths
from comfy_api.latest import io
from safetensors import SafetensorError

from ...kernels.log import cause, log
from ...ops.errors import W6A8Error
from ..host import compat, notices
from ..inspection.loras import name_patches
from ..loading.lora_files import load_lora
from . import common


def _strength(name: str, what: str) -> Any:
    tooltip = f"How strongly the LoRA changes the {what}. It may be negative."
    return io.Float.Input(name, default=1.0, min=-100.0, max=100.0, step=0.01, tooltip=tooltip)


class W6A8LoraLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8LoraLoader",
            search_aliases=["load lora", "lora stack", "6-bit lora"],
            has_intermediate_output=True,
            display_name="Load LoRA (W6A8)",
            category=common.CATEGORY,
            description="Runs a LoRA beside the quantized weights instead of merging it, so that it adds no noise. "
            "Chain several to stack them.",
            inputs=[
                io.Model.Input("model", optional=True, tooltip="Connect a model, a text encoder or both."),
                io.Clip.Input("clip", optional=True, tooltip="Needed only if the LoRA changes the text encoder."),
                io.Combo.Input("lora_name", folder_paths.get_filename_list("loras"), tooltip="The LoRA file."),
                _strength("strength_model", "diffusion model"),
                _strength("strength_clip", "text encoder"),
            ],
            outputs=[io.Model.Output(), io.Clip.Output()],
        )

    @classmethod
    @notices.shown
    def execute(
        cls, lora_name: str, strength_model: float = 1.0, strength_clip: float = 1.0, model: Any = None,
        clip: Any = None,
    ) -> io.NodeOutput:  # fmt: skip
        common.require_input("Load LoRA (W6A8)", model, clip)
        if (model is None or not strength_model) and (clip is None or not strength_clip):
            return io.NodeOutput(model, clip, ui={"text": ["The strength is 0, so nothing changes."]})
        path = folder_paths.get_full_path_or_raise("loras", lora_name)
        try:
            tensors, metadata = comfy.utils.load_torch_file(path, safe_load=True, return_metadata=True)
        except (ValueError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
            raise W6A8Error(f"it cannot be read ({cause(error)})", "Download the LoRA again", file=lora_name) from None
        *results, outcome = load_lora(model, clip, tensors, strength_model, strength_clip, lora_name)
        for result, given in zip(results, (model, clip), strict=True):
            if result is not given:
                name_patches(compat.patcher_of(result), compat.patcher_of(given), lora_name)
            if metadata and result is not given:
                compat.patcher_of(result).set_attachments("lora_metadata", metadata)  # as the stock loader does
        summary, *remarks = outcome.lines(most=None)
        log.info("W6A8: %s: %s", lora_name, summary)
        for remark in remarks:
            log.warning("W6A8: %s: %s", lora_name, remark)
        short = outcome.lines()[1:]
        return io.NodeOutput(*results, ui={"text": [summary]} | ({"warnings": short} if short else {}))
