"""What the pack relies on inside ComfyUI, and how its versions differ."""

from __future__ import annotations

import contextlib
import functools
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.quant_ops
import comfy.sd1_clip
import torch
from torch import Tensor, nn

from ...ops.formats import MARKER, W4A8, W6A8, Format, marker_tensor, parse_marker
from ...ops.tensor.layout import LAYOUT

# Before 0.38 the loader has no 6-bit name, but its 4-bit branch takes the same tensors.
LOADABLE_W6A8 = W6A8 if W6A8 in comfy.quant_ops.QUANT_ALGOS else W4A8

# Every call of mixed_precision_ops makes new classes. The pack's layers share these.
MixedLinear: Any = comfy.ops.mixed_precision_ops().Linear
MixedExperts: Any = comfy.ops.mixed_precision_ops().MoEExperts

# What loading, offloading and dynamic VRAM hang on a module. A copy must start without it.
_LOAD_STATE = re.compile(
    r"_v|_v_\w+|_pins?|_pin_\w+|_prefetch|_comfy_graph\w*|seed_key|(weight|bias)_(lowvram_)?function"
    r"|dynamic_(vbars|pins|patchers)|comfy_patched_weights|prev_comfy_cast_weights|comfy_force_cast_weights"
    r"|model_(loaded_weight_memory|lowvram|offload_buffer_memory)|lowvram_patch_counter|current_weight_patches_uuid"
    r"|_comfy_cross_step_state|_branch|_factors|_hook_patches|_unhooked"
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


def patched_key(weight_functions: list[Any]) -> str | None:
    """The key of an offloaded weight whose functions only merge patches. None if a node added its own."""
    merges = all(isinstance(function, comfy.model_patcher.LowVramPatch) for function in weight_functions)
    return weight_functions[0].key if merges else None


def is_paged(layer: nn.Module) -> bool:
    """Whether dynamic VRAM manages this layer's weight."""
    return getattr(layer, "_v", None) is not None


def is_paged_in(layer: Any) -> bool:
    """Whether dynamic VRAM had room to keep the weight that it last cast."""
    return layer._v_signature is not None


def _is_watched(layer: nn.Module) -> bool:
    """Whether anything expects to see the layer's own input or output."""
    everywhere = nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks
    return bool(layer._forward_pre_hooks or layer._forward_hooks or everywhere or "forward" in vars(layer))


def fuse_input_act(kind: type, fused: Callable[..., Tensor | None]) -> None:
    """Give `fused` the calls of `comfy.ops.linear_input_act` on layers of `kind`. It declines with None.

    No host fuses through the module: older ones know only their own INT8 layout, and the newest
    calls the bare weight, which has no branch.
    """
    stock = comfy.ops.linear_input_act

    def attempt(
        layer: Any, x: Tensor, input_act: str | None, act_weight: Any = None, act_eps: float = 0.0,
        residual: Tensor | None = None, residual_scale: Tensor | None = None, *newer: Any, **named: Any,
    ) -> Tensor | None:  # fmt: skip
        if newer or named or _is_watched(layer):
            return None
        if not isinstance(act_weight, nn.Module):
            return fused(layer, x, input_act, act_weight, act_eps, residual, residual_scale)
        norm: Any = act_weight
        if norm.weight is None or norm.eps is None or _is_watched(norm):
            return None
        with comfy.ops.CastBiasWeightContext(norm, x, offloadable=True) as (scale, _):
            return fused(layer, x, input_act, scale, norm.eps, residual, residual_scale)

    @functools.wraps(stock)
    def linear_input_act(linear: Any, *args: Any, **kwargs: Any) -> Any:
        ours = isinstance(linear, kind) and not torch.compiler.is_compiling()
        out = attempt(linear, *args, **kwargs) if ours else None
        return stock(linear, *args, **kwargs) if out is None else out

    comfy.ops.linear_input_act = linear_input_act


@contextlib.contextmanager
def unfused(layers: list[Any]) -> Iterator[None]:
    """Have these layers called as modules. ComfyUI folds some activations in, and then never calls them."""
    fused = comfy.ops.linear_input_act

    def apart(linear: Any, x: Tensor, input_act: str, *more: Any, **named: Any) -> Tensor:
        if more or named or input_act not in ("gelu_tanh", "swiglu"):
            return fused(linear, x, input_act, *more, **named)
        return linear(comfy.ops.INPUT_ACT_EAGER[input_act](x))

    forced = [layer for layer in layers if not getattr(layer, "comfy_force_forward", False)]
    comfy.ops.linear_input_act = apart
    for layer in forced:
        layer.comfy_force_forward = True  # newer hosts ask this
    try:
        yield
    finally:
        comfy.ops.linear_input_act = fused
        for layer in forced:
            del layer.comfy_force_forward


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


def settle_dtypes(model: nn.Module) -> None:
    """Dynamic VRAM leaves tensors in the dtype of their file and casts them as it loads. A plain patcher does not."""
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            dtype = getattr(module, f"{name}_comfy_model_dtype", None)
            if dtype not in (None, tensor.dtype) and type(tensor) in (Tensor, nn.Parameter):
                cast = tensor.to(dtype)
                setattr(module, name, nn.Parameter(cast, requires_grad=False) if name in module._parameters else cast)


def with_model(patcher: Any, model: nn.Module) -> Any:
    """A patcher with the options and patches of `patcher` around another model."""
    twin = patcher.clone(model_override=(model, ({}, {}, {}, set())))
    twin.parent = None  # or the old model would stay in RAM
    twin.size = 0
    twin.hook_backup, twin.cached_hook_patches = {}, {}
    twin.patches_uuid, twin.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    return twin
