"""What the pack adds to a ModelPatcher: branches that no part of ComfyUI can lose, and hooks on 6-bit layers.

A branch is the object patch `<layer>.branch`. It acts after the patches in `patcher.patches`.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import comfy.utils
from comfy_kitchen.tensor import QuantizedTensor

from ...kernels.log import warn_once
from ..layers.linear import W6A8Linear
from ..lora.branch import Branch, Patch

if TYPE_CHECKING:
    from comfy.model_patcher import ModelPatcher as _Base
else:
    _Base = object

BAKING = (
    "a LoRA that is saved into 6-bit weights adds noise. For the best file, load the LoRA onto the original model "
    "and quantize after that."
)


def _slot(key: str) -> str:
    return key.removesuffix("weight") + "branch"


def target_key(target: Any) -> str:
    """The weight that an item of `add_patches` is for. A slice of one is (key, offset[, function])."""
    return target if isinstance(target, str) else target[0]


def _owner(patcher: Any, key: str) -> W6A8Linear | None:
    try:
        module = comfy.utils.get_attr(patcher.model, key.rpartition(".")[0])
    except AttributeError:
        return None
    return module if isinstance(module, W6A8Linear) else None


def layer_of(patcher: Any, key: str) -> W6A8Linear | None:
    """The pack's layer whose weight `key` is."""
    return _owner(patcher, key) if key.endswith(".weight") else None


def branches(patcher: Any) -> dict[str, Branch]:
    """By the key of their weight."""
    patches = patcher.object_patches.items()
    return {name.removesuffix("branch") + "weight": item for name, item in patches if isinstance(item, Branch)}


def patches_of(patcher: Any, key: str) -> list[Any]:
    """Everything that changes a weight, in order, as `comfy.lora.calculate_weight` takes it."""
    branch = patcher.object_patches.get(_slot(key)) if key.endswith(".weight") else None
    return [*patcher.patches.get(key, ()), *(branch.patches if isinstance(branch, Branch) else ())]


def unpatched_weight(patcher: Any, key: str) -> Any:
    """Whichever clone is loaded."""
    return patcher.backup[key].weight if key in patcher.backup else comfy.utils.get_attr(patcher.model, key)


def recount(patcher: Any) -> None:
    patcher.size = 0
    patcher.size = patcher.model_size() + sum(branch.nbytes for branch in branches(patcher).values())


def add_branches(patcher: Any, patches: Mapping[str, list[Patch]]) -> None:
    """Each key's patches join its branch. None of them may have an `obstacle`."""
    earlier = branches(install_mixin(patcher))
    for key, added in patches.items():
        weight, before = unpatched_weight(patcher, key), earlier[key].patches if key in earlier else ()
        patcher.add_object_patch(_slot(key), Branch([*before, *added], weight.shape, weight.dtype))
    recount(patcher)
    # ComfyUI loads and counts the weights again when this differs. Another strength leaves it the same.
    ranks = sorted((key, branch.rank) for key, branch in branches(patcher).items())
    patcher.patches_uuid = uuid.uuid5(patcher.patches_uuid, repr(ranks))


def fold(patcher: Any, keys: Iterable[str]) -> None:
    """Turn the branches of `keys` into ordinary patches."""
    folded = branches(patcher).keys() & set(keys)
    for key in folded:
        patcher.patches[key] = patches_of(patcher, key)
        del patcher.object_patches[_slot(key)]
    if folded:
        patcher.patches_uuid = uuid.uuid4()
        recount(patcher)


class _Additions(_Base):
    def _six_bit_layers(self) -> list[W6A8Linear]:
        return [module for module in self.model.modules() if isinstance(module, W6A8Linear)]

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return install_mixin(super().clone(*args, **kwargs))  # compile and hooks ask for another class

    def add_patches(self, patches: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        # A merge offers scales and markers too. They follow from the merged weight.
        keys = {target: target_key(target) for target in patches}
        wanted = [t for t, key in keys.items() if key.endswith((".weight", ".bias")) or not _owner(self, key)]
        if requantized := [key for key in keys.values() if layer_of(self, key)]:
            warn_once(
                "a LoRA or a model is merged into 6-bit weights, which adds noise, and is slow for offloaded layers. "
                "Load LoRA (W6A8) runs plain LoRAs without merging."
            )
            fold(self, requantized)  # a merge ratio or a DoRA acts on the earlier LoRAs too
        return super().add_patches({target: patches[target] for target in wanted}, *args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        found = super().get_key_patches(*args, **kwargs)
        return found | {key: [*found[key], *branch.patches] for key, branch in branches(self).items() if key in found}

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> Any:
        # ComfyUI's own way raises on an offloaded weight that is stored as integers, so it is not shown those.
        model = self.model if model is None else model
        packed = [name for name, weight in model.named_parameters() if isinstance(weight, QuantizedTensor)]

        def hide(module: Any, state: dict[str, Any], *_: Any) -> None:
            for name in packed:
                state.pop(name, None)

        with model.register_state_dict_post_hook(hide):
            state = super().model_state_dict_for_saving(model, prefix)
        branched = branches(self)
        for name in packed:
            key = prefix + name
            if key in branched and (layer := layer_of(self, key)):
                warn_once(BAKING)
                weight = layer.merged(unpatched_weight(self, key), patches_of(self, key), key, self.load_device)
            elif key in self.backup:  # its patches are in it
                weight = comfy.utils.get_attr(self.model, key)
            else:
                weight = self.patch_weight_to_device(key, device_to=self.load_device, return_weight=True)
            state |= weight.to("cpu").state_dict(name)
        return state

    def get_combined_hook_patches(self, hooks: Any) -> Any:
        return {key: item for key, item in super().get_combined_hook_patches(hooks).items() if not layer_of(self, key)}

    def patch_hooks(self, hooks: Any) -> None:
        self._unhook()
        super().patch_hooks(hooks)
        for key, patches in super().get_combined_hook_patches(hooks).items():
            if layer := layer_of(self, key):
                layer.hook([Patch(*patch) for patch in patches], key, self.load_device)

    def _unhook(self) -> None:
        for layer in self._six_bit_layers():
            layer.unhook()

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        self._unhook()
        super().unpatch_hooks(*args, **kwargs)

    def partially_unload(self, *args: Any, **kwargs: Any) -> Any:
        if self.current_hooks is not None:
            self.unpatch_hooks()  # or a hooked weight would be pinned, and then freed
        return super().partially_unload(*args, **kwargs)

    def cleanup(self) -> None:
        super().cleanup()
        if self.is_dynamic():  # between runs, dynamic VRAM can evict a weight but not its branch
            for layer in self._six_bit_layers():
                layer.place_branch()


@cache
def _with_additions(base: type) -> type:
    return type(base.__name__, (_Additions, base), {})


def install_mixin(patcher: Any) -> Any:
    """Add the above to a patcher of any class: stock, dynamic or another pack's."""
    if not isinstance(patcher, _Additions):
        kind: type = type(patcher)
        patcher.__class__ = _with_additions(kind)
    return patcher
