"""A LoRA file onto a MODEL and a CLIP: as branches where it can be, and merged where it cannot."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import comfy.lora
import comfy.lora_convert
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.tensor import layout
from .. import patch_switches
from ..host import compat
from ..layers.kinds import dense_shape
from ..lora.adapters import Patch, fits, target_key
from ..patches.model_patcher import branches_of

MODEL, TEXT_ENCODER = "model", "text encoder"
_NAMED = 8  # names in one line of a short report


@dataclass
class Outcome:
    """What became of each part of a LoRA."""

    branched: set[str] = field(default_factory=set)
    patched: set[str] = field(default_factory=set)  # tensors that are not quantized, so merging loses nothing
    merged: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by the reason
    misfits: set[str] = field(default_factory=set)
    unmatched: set[str] = field(default_factory=set)
    strengths: list[float] = field(default_factory=list)  # of the model and the text encoder, where they changed
    unreached: list[str] = field(default_factory=list)  # MODEL or TEXT_ENCODER: it has a strength, and nothing fits it

    def lines(self, most: int | None = _NAMED) -> list[str]:
        """A summary, and a line for each kind of thing that the user should know about."""

        def listed(title: str, keys: set[str]) -> str:
            names = [name if name.isprintable() else ascii(name) for name in sorted(keys)[:most]]
            rest = f" and {len(keys) - len(names)} more" if len(names) < len(keys) else ""
            return f"{title} ({len(keys)}): {', '.join(names)}{rest}"

        groups = {f"Merged and quantized again, because of {why}": keys for why, keys in self.merged.items()}
        groups |= {"Skipped, because the shape differs": self.misfits, "Keys that match nothing": self.unmatched}
        remarks = [listed(title, keys) for title, keys in groups.items() if keys]
        if MODEL in self.unreached:  # many LoRAs have no part for the text encoder, so that is no warning
            remarks.insert(0, "No part of this LoRA fits the model. Check that it was made for this one.")
        return [self._summary(), *remarks]

    def _summary(self) -> str:
        changed = self.branched.union(self.patched, *self.merged.values())
        count = len({key.rpartition(".")[0] for key in changed})
        strengths = " and ".join(f"{strength:g}" for strength in dict.fromkeys(self.strengths))
        extent = f"{count} layer{'s' * (count != 1)} at strength {strengths}"
        nothing = f"Nothing reached the {' or the '.join(self.unreached)}."
        if not changed:
            return nothing
        if MODEL in self.unreached:
            return f"{nothing} Only the text encoder changed: {extent}."
        return f"LoRA applied to {extent}. {nothing}" if self.unreached else f"LoRA applied to {extent}."


class _Watched(dict[str, Tensor]):
    """Notes the keys that ComfyUI reads, as it only logs the others."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__(tensors)
        self.unread = set(tensors)

    def __getitem__(self, key: str) -> Tensor:
        self.unread.discard(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)


def _is_misfit(patcher: Any, target: Any, value: Any) -> bool:
    key = target_key(target)
    try:
        weight = comfy.utils.get_attr(patcher.model, key)
    except AttributeError:
        return False
    if not isinstance(weight, Tensor):  # newer ComfyUIs patch settings too
        return False
    patch = Patch(1.0, value, 1.0, *(() if isinstance(target, str) else target[1:]))
    if key.endswith(".weight") and (shape := dense_shape(comfy.utils.get_attr(patcher.model, key.rpartition(".")[0]))):
        weight = torch.empty(shape, device="meta")  # a packed bank is held flat
    return not fits(patch, comfy.lora.calculate_shape(patcher.patches.get(key, []), weight, key))


def _apply(patcher: Any, loaded: dict[Any, Any], strength: float, outcome: Outcome, part: str) -> set[Any]:
    """Returns the targets that are this model's. ComfyUI decides which those are, as it does for its own loader."""
    misfits = {target for target, value in loaded.items() if _is_misfit(patcher, target, value)}
    added = set(patcher.add_patches({t: value for t, value in loaded.items() if t not in misfits}, strength))
    outcome.misfits |= set(map(target_key, misfits))
    outcome.strengths += [strength] if added else []
    outcome.unreached += [] if added else [part]

    branches, weights = branches_of(patcher), dict(patcher.model.named_parameters(remove_duplicate=False))
    for target in added:
        key = target_key(target)
        branch = branches.get(key)
        if branch and branch.merge and branch.merge.storage.stays_dense:
            outcome.patched.add(key)
        elif branch:
            is_beside = any(patch.value is loaded[target] for patch in branch.beside)
            (outcome.branched if is_beside or not branch.merge else outcome.merged[branch.merge.reason]).add(key)
        elif not isinstance(weights.get(key), QuantizedTensor):
            outcome.patched.add(key)
        elif layout.is_own(weights[key]):
            outcome.merged[f"the patch model_patcher being off: {patch_switches.why_off('model_patcher')}"].add(key)
        else:
            foreign = "a stock loader (put Apply W6A8 first)" if layout.is_packed(weights[key]) else "another format"
            outcome.merged[foreign].add(key)
    return added | misfits


def load_lora(
    model: Any, clip: Any, tensors: dict[str, Tensor], strength_model: float, strength_clip: float, name: str = ""
) -> tuple[Any, Any, Outcome]:
    """Clones of `model` and `clip`, either of which may be None, with the LoRA. `name` is for messages."""
    for subject in (model, clip):
        if subject is not None:  # a module that the last run wrapped around a block would hide its layers' names
            compat.patcher_of(subject).unpatch_model(unpatch_weights=False)
    key_map: dict[str, Any] = {}
    if model is not None:
        key_map = comfy.lora.model_lora_keys_unet(model.model, key_map)
    if clip is not None:
        key_map = comfy.lora.model_lora_keys_clip(clip.cond_stage_model, key_map)
    try:
        watched = _Watched(comfy.lora_convert.convert_lora(tensors))
        loaded = comfy.lora.load_lora(watched, key_map, log_missing=False)
    except KeyError as error:
        raise W6A8Error(f"its tensor {error} is missing", "Download the LoRA again", file=name) from None

    outcome, results = Outcome(), []
    found: set[Any] = set()
    for part, subject, strength in ((MODEL, model, strength_model), (TEXT_ENCODER, clip, strength_clip)):
        if subject is not None:
            twin = subject.clone()
            own = _apply(compat.patcher_of(twin), loaded, strength, outcome if strength else Outcome(), part)
            subject, found = twin if own and strength else subject, found | own
        results.append(subject)
    outcome.unmatched = watched.unread | {target_key(target) for target in loaded.keys() - found}

    remedy = "Choose a LoRA for this model, and connect the CLIP if the LoRA is for the text encoder"
    if not found:
        given = " or the ".join(part for part, subject in ((MODEL, model), (TEXT_ENCODER, clip)) if subject is not None)
        example = f", such as {min(tensors)!r}," if tensors else ""
        raise W6A8Error(f"none of its keys{example} matches the {given}", remedy, file=name)
    if outcome.misfits and not (outcome.branched or outcome.patched or outcome.merged):
        raise W6A8Error("it is for a weight of another shape", remedy, file=name, layer=min(outcome.misfits))
    return results[0], results[1], outcome
