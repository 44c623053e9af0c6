"""What each patch relies on in ComfyUI. A patch whose target has changed switches itself off."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from .. import patch_switches
from ..host import linear_groups
from .model_patcher import BranchingPatcher


class Target(NamedTuple):
    path: str  # "module:attribute"
    leading: str = ""  # the names of its first parameters, which the patch passes or takes by position
    keywords: str = ""  # those that it passes by name
    optional: str = ""  # those that newer ComfyUIs have after the leading ones


_PATCHER = "comfy.model_patcher:ModelPatcher"
_ATTENTION = "comfy.ldm.modules.attention"
_CAST = (Target("comfy.ops:CastBiasWeightContext"), Target("comfy.ops:cast_bias_weight", "s input", "offloadable"))

TARGETS: dict[str, Sequence[Target]] = {
    "model_patcher": (
        Target(f"{_PATCHER}.is_dynamic", "self"),
        Target(f"{_PATCHER}Dynamic.restore_loaded_backups", "self"),
        Target("comfy.model_management:pin_memory", "tensor"),
        Target("comfy.model_management:unpin_memory", "tensor"),
        Target("comfy.lora:calculate_weight", "patches weight key", "original_weights"),
        Target("comfy.lora:calculate_shape", "patches weight key"),
    ),
    "linear_input_act": (
        Target("comfy.ops:linear_input_act", "linear x input_act", "", "act_weight act_eps residual residual_scale"),
        Target("comfy.ops:INPUT_ACT_EAGER"),
        *_CAST,
    ),
    "combined_linear": (
        Target("comfy.ops:CombinedLinear.forward", "self x"),
        Target("comfy.ops:CombinedLinear.linear_input_act", "self x input_act act_weight act_eps"),
        *_CAST,
    ),
    "generation": (
        Target("comfy.text_encoders.llama:BaseGenerate.init_kv_cache"),
        Target("comfy.text_encoders.llama:Llama2_.init_kv_cache"),
    ),
    "fused_blocks": (Target("comfy.model_management:in_training"),),
    "traced_blocks": (Target("torch.overrides:TorchFunctionMode"), Target("torch:Tensor._make_wrapper_subclass")),
    "replayed_blocks": (
        Target("comfy.ops:run_every_op"),
        Target("comfy.ops:scaled_dot_product_attention"),
        Target(f"{_ATTENTION}:optimized_attention"),
    ),
    # Each kind of block is left to its guard, so that a change in one family does not slow the others.
    "written_blocks": _CAST,
    "attention": (
        Target("comfy.patcher_extension:WrappersMP.APPLY_MODEL"),
        Target(f"{_PATCHER}.add_wrapper_with_key", "self wrapper_type key wrapper"),
        Target(f"{_PATCHER}.remove_wrappers_with_key", "self wrapper_type key"),
        Target("comfy.model_base:BaseModel._apply_model", "self x t c_concat c_crossattn control transformer_options"),
        Target(f"{_ATTENTION}:attention_pytorch", "q k v heads mask attn_precision skip_reshape skip_output_reshape"),
        Target(f"{_ATTENTION}:get_attn_precision", "attn_precision current_dtype"),
    ),
    "sdpa_flags": (Target("torch._C:_get_sdp_priority_order"), Target("torch._C:_set_sdp_priority_order")),
    "pins": (
        Target("comfy.pinned_memory:pin_memory", "module subset"),
        Target("comfy.model_management:pin_memory", "tensor"),
        Target("comfy.model_management:unpin_memory", "tensor"),
    ),
    "qk_norm": (Target("comfy.ops:disable_weight_init.RMSNorm.weight_function"), *_CAST),
    "rope_table": (
        Target("comfy.ldm.flux.layers:EmbedND.forward", "self ids"),
        Target("comfy.ldm.flux.layers:rope"),
        Target("comfy.model_management:supports_fp64", "device"),
    ),
    "format_names": (Target("comfy.quant_ops:QUANT_ALGOS"),),
    "short_passes": (Target("comfy.cli_args:args"),),
    "casts": (
        Target("comfy.ops:disable_weight_init.LayerNorm.comfy_cast_weights"),
        Target("comfy.model_base:BaseModel.get_dtype", "self"),
        Target("comfy_aimdo.model_vbar:vbar_fault", "alloc"),
        Target("comfy_aimdo.model_vbar:vbar_signature_compare", "a b"),
        Target("comfy_aimdo.model_vbar:vbar_unpin", "alloc"),
    ),
}


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def _serves(target: Target, function: Callable[..., Any]) -> bool:
    if not (leading := target.leading.split()):
        return True
    try:
        inspect.signature(function).bind(*leading, **dict.fromkeys(target.keywords.split()))
    except TypeError:
        return False
    return all(map(str.__eq__, leading + target.optional.split(), _positional(function)))


def _can_override(method: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    """Whether it takes every call that ComfyUI's method takes, and means the same by each argument."""
    own, expected = _positional(method), _positional(theirs)
    if len(expected) > len(own) and not inspect.getfullargspec(method).varargs:
        return False
    if len(own) > len(expected) and not inspect.getfullargspec(theirs).varargs:
        return False
    return all(map(str.__eq__, own, expected))


def _checks(patch: str) -> Iterator[tuple[str, Callable[[Any], bool]]]:
    """The paths of its targets, each with what must be true of it."""
    if patch == "combined_linear" and not linear_groups.comfyui_has_groups():
        return  # it has nothing to act on
    for target in TARGETS[patch]:
        yield target.path, partial(_serves, target)
    if patch == "model_patcher":
        for name, method in vars(BranchingPatcher).items():
            calls_super = inspect.isfunction(method) and "__class__" in method.__code__.co_freevars
            if calls_super and name != "_load_list":  # which only saves time, if ComfyUI calls it at all
                for base in (_PATCHER, f"{_PATCHER}Dynamic"):
                    yield f"{base}.{name}", partial(_can_override, method)


def misfit(patch: str) -> str:
    """The first target of `patch` that has changed. Empty if none has."""
    for path, fits in _checks(patch):
        name = path.replace(":", ".")
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return f"this ComfyUI has no {name}"
        if not fits(found):
            return f"{name} takes other arguments in this ComfyUI"
    return ""


def switch_off_misfits() -> None:
    for patch in filter(patch_switches.is_on, patch_switches.PATCHES):
        if cause := misfit(patch):
            patch_switches.switch_off(patch, cause)
