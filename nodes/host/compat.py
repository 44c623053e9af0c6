"""What the pack relies on inside ComfyUI, and how its versions differ."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor, nn

from ...ops.errors import W6A8Error
from ...ops.formats import MARKER, Format, from_marker, marker_tensor, parse_marker
from ...ops.tensor.layout import sixteen_levels

PACKAGE = __name__.rpartition(".nodes.")[0]  # ComfyUI names it after its folder

# Every call of mixed_precision_ops makes new classes. The pack's layers share these.
MixedLinear: Any = comfy.ops.mixed_precision_ops().Linear
MixedExperts: Any = comfy.ops.mixed_precision_ops().MoEExperts

# In newer ComfyUI, a child module by which a model's file or a LoRA names the kernel of its parent's attention.
ATTENTION_SETTING = "comfy_attention"

_GLOBAL_PRE_HOOKS, _GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks

_NOTHING_TO_DO = contextlib.nullcontext()
_is_paused: ContextVar[bool] = ContextVar("w6a8_is_paused", default=False)


def text_encoder_options() -> dict[str, Any]:
    # ComfyUI looks for markers only in some text encoders. This makes all of them look.
    offload = comfy.model_management.text_encoder_offload_device()
    return {"quantization_metadata": {"mixed_ops": True}, "initial_device": offload}


def relabel(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give layers of 3, 5 and 6 bits the format that this ComfyUI loads. All else that a marker says stays."""
    for key in [key for key in state if key.rpartition(".")[2] == MARKER]:
        marker = parse_marker(state[key])
        if (stored := from_marker(marker)).stand_in:
            state[key] = marker_tensor(marker | stored.marker() | {"format": loadable_name(stored)})
            codebook = f"{key.removesuffix(MARKER)}weight_codebook"
            if codebook in state and stored.name not in comfy.quant_ops.QUANT_ALGOS:
                state[codebook] = sixteen_levels(state[codebook])
    return state


def private_name(name: str) -> str:
    """Under which the patch format_names gives ComfyUI a format."""
    return f"comfy_w6a8:{name}"


def loadable_name(stored: Format) -> str:
    """What to call the format, for ComfyUI to load its tensors. Before 0.38, its 4-bit one takes those of any width."""
    known = (name for name in (stored.name, private_name(stored.name)) if name in comfy.quant_ops.QUANT_ALGOS)
    return next(known, stored.stand_in or stored.name)


def is_linear(module: nn.Module) -> bool:
    """Whether this is one of ComfyUI's Linear layers. Its mixed-precision one is no nn.Linear."""
    return hasattr(module, "comfy_cast_weights") and (
        isinstance(module, nn.Linear) or (hasattr(module, "in_features") and not hasattr(module, "num_experts"))
    )


def is_paged(layer: nn.Module) -> bool:
    """Whether dynamic VRAM manages this layer's weight."""
    return getattr(layer, "_v", None) is not None


def drop_outgrown_pages(layer: Any) -> None:
    """If its weight no longer fits those that dynamic VRAM gave it. The next load gives it new ones."""
    if is_paged(layer) and layer._v[2] < comfy.memory_management.vram_aligned_size([layer.weight, layer.bias]):
        del layer._v


def is_paged_in(layer: Any) -> bool:
    """Whether dynamic VRAM had room to keep the weight that it last cast."""
    return layer._v_signature is not None


def is_lasting(layer: nn.Module, name: str, cast: Tensor | None) -> bool:
    """Whether a cast gave the layer's own "weight" or "bias". One that it converted or patched is the block's."""
    return cast is layer._parameters[name] or cast is vars(layer).get(f"_v_{name}")


def has_global_hooks() -> bool:
    return bool(_GLOBAL_PRE_HOOKS or _GLOBAL_HOOKS)


def is_watched(module: nn.Module) -> bool:
    """Whether anything expects to see the module's own input or output, or has replaced its forward."""
    if module._forward_pre_hooks or module._forward_hooks or has_global_hooks():
        return True
    # Taking a patch back leaves the class's own method on the instance.
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


@contextlib.contextmanager
def outliving_the_block() -> Iterator[None]:
    """For VRAM that is taken during a forward and kept. Newer ComfyUIs record a block's allocations to replay them.

    Nothing that the block allocated may be freed in here. ComfyUI's pause is a flag, so only the outermost sets it.
    """
    pause = getattr(comfy.model_prefetch, "pause_malloc_graph", None)
    if pause is None or _is_paused.get():
        yield
        return
    token = _is_paused.set(True)
    try:
        with pause():
            yield
    finally:
        _is_paused.reset(token)


def repeatable_casts(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Around a run of layers that will run again within the same call of their block.

    A prefetched weight that dynamic VRAM cannot keep gets its LoRA added in place at every cast. This takes it off.
    """
    buffers = []
    for module in modules:
        state = vars(module)
        is_patched = state.get("weight_lowvram_function") or state.get("bias_lowvram_function")
        if is_patched and (prefetch := state.get("_prefetch")) and prefetch["signature"] is None:
            buffers.append((prefetch["xfer_dest"], prefetch["xfer_dest"].clone()))
    return _restoring(buffers) if buffers else _NOTHING_TO_DO


@contextlib.contextmanager
def _restoring(buffers: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    try:
        yield
    finally:
        for buffer, unpatched in buffers:
            buffer.copy_(unpatched)


def attention_keywords(module: nn.Module, transformer_options: Any) -> dict[str, Any]:
    """What ComfyUI passes to each attention call that `module` makes."""
    if (setting := module._modules.get(ATTENTION_SETTING)) is None:
        return {"transformer_options": transformer_options}
    return {"transformer_options": transformer_options, "preferred_attention": setting}


def refuse_gguf(model: nn.Module) -> None:
    """The layers of ComfyUI-GGUF show their weights to no other node."""
    if any(hasattr(module, "is_ggml_quantized") for module in model.modules()):
        raise W6A8Error(
            "the input comes from a GGUF loader, whose weights other nodes cannot read",
            "Choose the .gguf file in Load Diffusion Model (W6A8) or Load Text Encoder (W6A8) instead",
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
        if hasattr(module, "encode_token_weights") and isinstance(getattr(module, "transformer", None), nn.Module):
            yield f"{name}.transformer.".lstrip("."), module.transformer


def unload(patcher: Any) -> None:
    """Put the weights back on the offload device, with no patch of any clone applied."""
    comfy.model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
    patcher.unpatch_model(patcher.offload_device)


def loaded_dtype(module: nn.Module, name: str) -> torch.dtype:
    """Dynamic VRAM leaves a tensor in the dtype of its file, and casts it to this as it loads."""
    return getattr(module, f"{name}_comfy_model_dtype", None) or getattr(module, name).dtype
