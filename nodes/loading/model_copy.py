"""A loaded model as a sink: a copy with some layers replaced. The original stays as it was.

Object patches would be cheaper, but they leave the dense weights in RAM and in ComfyUI's accounting.
"""

from __future__ import annotations

import copy
import types
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import comfy.model_patcher
import comfy.utils
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...ops.formats import INT8
from ...ops.tensor import layout
from ..host import compat, linear_groups
from ..host.load_state import without_load_state
from ..layers.kinds import adopted, kind_of
from ..layers.linear import W6A8Linear
from ..layers.warm_up import warm_up
from ..patch_switches import is_on
from ..patches.install import install_patches
from ..patches.model_patcher import install_mixin


def _copy_attributes(original: Any, memo: dict[int, Any]) -> None:
    state = dict(vars(original))
    # The config is read-only, and answers for attributes that it lacks, which misleads deepcopy.
    shared = {name: state.pop(name) for name in ("model_config", "current_patcher", "tokenizer") if name in state}
    copied = {name: copy.deepcopy(value, memo) for name, value in without_load_state(state, memo).items()}
    vars(memo[id(original)]).update(copied | shared)


def _copy_model(model: nn.Module, replacements: Mapping[str, nn.Module], memo: dict[int, Any]) -> nn.Module:
    groups = linear_groups.groups_of(model.modules())
    memo |= {id(group): object.__new__(type(group)) for group in groups}
    memo |= {id(model.get_submodule(name)): layer for name, layer in replacements.items()}
    for module in model.modules():
        if isinstance(module, W6A8Linear):
            copy.deepcopy(module, memo)

    fresh = [module for module in model.modules() if id(module) not in memo]
    for module in fresh:
        memo[id(module)] = object.__new__(type(module))
        for parameter in module.parameters(recurse=False):
            if isinstance(parameter, QuantizedTensor):  # never written in place, so the bytes are shared
                memo[id(parameter)] = nn.Parameter(parameter.detach(), requires_grad=False)
    for module in fresh:
        _copy_attributes(module, memo)
        if hasattr(twin := memo[id(module)], "comfy_cast_weights"):
            twin.weight_function, twin.bias_function = [], []

    for group in groups:
        _copy_attributes(group, memo)
        linear_groups.regroup(memo[id(group)], {})
    return memo[id(model)]


def replace_layers(model: nn.Module, replacements: Mapping[str, nn.Module]) -> None:
    """In place, by name. The model must be unloaded."""
    old = {name: model.get_submodule(name) for name in replacements}
    for name, layer in replacements.items():
        model.set_submodule(name, layer)
    successors = {id(old[name]): layer for name, layer in replacements.items()}
    for group in linear_groups.groups_of(old.values()):
        linear_groups.regroup(group, successors)


def _settle_dtypes(model: nn.Module) -> None:
    """For a plain patcher, which does not cast as it loads."""
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if (dtype := compat.loaded_dtype(module, name)) != tensor.dtype and type(tensor) in (Tensor, nn.Parameter):
                cast = tensor.to(dtype)
                setattr(module, name, nn.Parameter(cast, requires_grad=False) if name in module._parameters else cast)


def _with_model(patcher: Any, model: nn.Module) -> Any:
    """A patcher with the options and patches of `patcher` around another model."""
    twin = patcher.clone(model_override=(model, ({}, {}, {}, set())))
    twin.parent = None  # or the old model would stay in RAM
    twin.size = 0
    twin.hook_backup, twin.cached_hook_patches = {}, {}
    twin.patches_uuid, twin.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    return twin


def _reload(
    model: nn.Module, backups: tuple[Any, ...], devices: tuple[Any, Any], family: Any, disable_dynamic: bool = False
) -> Any:
    holder = comfy.model_patcher.ModelPatcher(model, *devices)
    if is_on("model_patcher"):
        install_mixin(holder, index=False)
    holder.backup, holder.backup_buffers, holder.object_patches_backup, holder.pinned = backups
    holder.clone_base_uuid = family
    compat.unload(holder)
    patcher = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    twin = _copy_model(model, {}, {})
    if disable_dynamic and hasattr(model, "dynamic_vbars"):
        _settle_dtypes(twin)
    return install_patches(patcher(twin, *devices))


def _reload_from_memory(patcher: Any) -> None:
    """Compile, hooks and multi-GPU ask for a second model. From the file, it would lose the pack's layers."""
    devices = (patcher.load_device, patcher.offload_device)
    patcher.cached_patcher_init = (_reload, (*patcher.get_clone_model_override(), devices, patcher.clone_base_uuid))


def int8_networks(patcher: Any) -> tuple[str, ...]:
    """The prefixes of those that have no packed layer of fewer bits."""
    return tuple(
        prefix
        for prefix, network in compat.networks(patcher)
        if all(isinstance(layout.format_of(module.weight), INT8) for module in network.modules() if kind_of(module))
    )


def take_over(patcher: Any, weight_only: bool = False, left_to_comfyui: tuple[str, ...] = ()) -> None:
    """Move the layers of a model that nobody else holds onto the pack's kernels, but for those under some prefixes."""
    compat.unload(patcher)  # a text encoder can arrive on the GPU already, where layers must not be swapped
    layers = adopted(patcher.model, weight_only)
    replace_layers(patcher.model, {name: one for name, one in layers.items() if not name.startswith(left_to_comfyui)})
    patcher.size = 0
    _reload_from_memory(install_patches(patcher))
    warm_up(patcher)


def _merge_unquantized(patcher: Any) -> None:
    """ComfyUI rounds a patch differently as it is resident, offloaded or saved. Merged once, it is always the same."""
    for key, parameter in list(patcher.model.named_parameters(remove_duplicate=False)):
        if key in patcher.patches and not isinstance(parameter, QuantizedTensor):
            patched = patcher.patch_weight_to_device(key, device_to=patcher.load_device, return_weight=True)
            comfy.utils.set_attr_param(patcher.model, key, patched.to(parameter.device))
            del patcher.patches[key]


def rebuild(subject: Any, replacements: Mapping[str, nn.Module], merged: Iterable[str] = ()) -> Any:
    """A new MODEL or CLIP, with `replacements` by module name.

    `merged` are the keys whose patches are in the replacements already. If there are
    any, the patches of unquantized tensors are merged too. All others carry over.
    """
    patcher = compat.patcher_of(subject)
    compat.refuse_gguf(patcher.model)
    compat.unload(patcher)
    memo: dict[int, Any] = {}
    twin = install_patches(_with_model(patcher, _copy_model(patcher.model, replacements, memo)))
    merged = list(merged)
    for key in merged:
        twin.patches.pop(key, None)
    if merged:
        _merge_unquantized(twin)
    for name, patch in twin.object_patches.items():
        if isinstance(patch, types.MethodType) and id(patch.__self__) in memo:
            twin.object_patches[name] = types.MethodType(patch.__func__, memo[id(patch.__self__)])
    _reload_from_memory(twin)
    warm_up(twin)
    if subject is patcher:
        return twin
    clip = subject.clone()
    clip.patcher, clip.cond_stage_model = twin, twin.model
    return clip
