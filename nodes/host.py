"""What the pack relies on inside ComfyUI, and how its versions differ. Nothing else knows either."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import comfy.sd1_clip
from torch import Tensor, nn

from ..ops.formats import MARKER, W4A8, W6A8, Format, marker_tensor, parse_marker
from ..ops.layout import LAYOUT

# Before 0.38 the loader has no 6-bit name, but its 4-bit branch takes the same tensors.
LOADABLE_W6A8 = W6A8 if W6A8 in comfy.quant_ops.QUANT_ALGOS else W4A8

# Every call of mixed_precision_ops makes new classes. The pack's layers share these.
MixedLinear: Any = comfy.ops.mixed_precision_ops().Linear

# What loading, offloading and dynamic VRAM hang on a module. A copy must start without it.
_LOAD_STATE = re.compile(
    r"_v|_v_\w+|_pins?|_pin_\w+|_prefetch|_comfy_graph\w*|seed_key|(weight|bias)_(lowvram_)?function"
    r"|dynamic_(vbars|pins|patchers)|comfy_patched_weights|prev_comfy_cast_weights|comfy_force_cast_weights"
    r"|model_(loaded_weight_memory|lowvram|offload_buffer_memory)|lowvram_patch_counter|current_weight_patches_uuid"
)

# Names that ComfyUI changes while it loads a text encoder, and needs back to recognise the file.
_QWEN3_VL = {"model.lm_head.": "lm_head.", "model.": "model.language_model.", "visual.": "model.visual."}


def text_encoder_options() -> dict[str, Any]:
    # ComfyUI looks for markers only in some text encoders. This makes all of them look.
    offload = comfy.model_management.text_encoder_offload_device()
    return {"quantization_metadata": {"mixed_ops": True}, "initial_device": offload}


def is_load_state(attribute: str) -> bool:
    return bool(_LOAD_STATE.fullmatch(attribute))


def relabel(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the 6-bit layers of a state dict the marker that this host loads."""
    for key in [key for key in state if key.rpartition(".")[2] == MARKER]:
        stored = Format.from_marker(parse_marker(state[key].numpy().tobytes()))
        if stored.name == W6A8:
            state[key] = marker_tensor(stored.marker() | {"format": LOADABLE_W6A8})
    return state


def mark_six_bit(layer: nn.Module) -> None:
    vars(layer).update(layout_type=LAYOUT, quant_format=LOADABLE_W6A8)


def is_linear(module: nn.Module) -> bool:
    """Whether this is one of ComfyUI's Linear layers. Its mixed-precision one is no nn.Linear."""
    return hasattr(module, "comfy_cast_weights") and (
        isinstance(module, nn.Linear) or (hasattr(module, "in_features") and not hasattr(module, "num_experts"))
    )


def patcher_of(subject: Any) -> Any:
    """The ModelPatcher of a MODEL or a CLIP."""
    return getattr(subject, "patcher", subject)


def networks(patcher: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that are one file each, with the prefix of their patch keys."""
    model = patcher.model
    if hasattr(model, "diffusion_model"):
        yield "diffusion_model.", model.diffusion_model
        return
    for name, module in model.named_modules():
        if isinstance(module, comfy.sd1_clip.SDClipModel):
            yield f"{name}.transformer.".lstrip("."), module.transformer


def text_encoder_file_names(names: list[str]) -> dict[str, str]:
    """For each tensor of a loaded text encoder, its name in a file."""
    deepstack = "visual.deepstack_merger_list.0.norm.weight" in names
    hybrid = "model.layers.0.linear_attn.A_log" in names
    if not hybrid and not (deepstack and "model.layers.49.self_attn.q_proj.weight" not in names):
        return {name: name for name in names}
    return {
        name: next((new + name.removeprefix(old) for old, new in _QWEN3_VL.items() if name.startswith(old)), name)
        for name in names
    }


def unload(patcher: Any) -> None:
    """Put the weights back on the offload device, with no patch of any clone applied."""
    comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
    patcher.unpatch_model(patcher.offload_device)


def with_model(patcher: Any, model: nn.Module) -> Any:
    """A patcher with the options and patches of `patcher` around another model."""
    twin = patcher.clone(model_override=(model, ({}, {}, {}, set())))
    twin.parent = None  # or the old model would stay in RAM
    twin.size = 0
    twin.hook_backup, twin.cached_hook_patches = {}, {}
    twin.patches_uuid, twin.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    return twin
