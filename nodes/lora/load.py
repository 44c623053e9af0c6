"""A LoRA file onto a MODEL and a CLIP: as branches where it can be, and merged where it cannot."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import comfy.lora
import comfy.lora_convert
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.tensor import layout
from ..host import compat
from ..patches.model_patcher import add_branches, layer_of, target_key, unpatched_weight
from .branch import Patch, fits, obstacle

_NAMED = 8  # names in one line of a short report


@dataclass
class Outcome:
    """What became of each part of a LoRA."""

    branched: set[str] = field(default_factory=set)
    patched: set[str] = field(default_factory=set)  # tensors that are not quantized, so merging loses nothing
    merged: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by the reason
    misfits: set[str] = field(default_factory=set)
    unmatched: set[str] = field(default_factory=set)

    def lines(self, most: int | None = _NAMED) -> list[str]:
        """A summary, and a line for each kind of thing that the user should know about."""

        def listed(title: str, keys: set[str]) -> str:
            names = [name if name.isprintable() else ascii(name) for name in sorted(keys)[:most]]
            rest = f" and {len(keys) - len(names)} more" if len(names) < len(keys) else ""
            return f"{title} ({len(keys)}): {', '.join(names)}{rest}"

        groups = {f"Merged and quantized again, because of {why}": keys for why, keys in self.merged.items()}
        groups |= {"Skipped, because the shape differs": self.misfits, "Keys that match nothing": self.unmatched}
        summary = f"Layers with a branch: {len(self.branched)}. Unquantized tensors patched: {len(self.patched)}."
        return [summary, *(listed(title, keys) for title, keys in groups.items() if keys)]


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


def _apply(patcher: Any, loaded: dict[Any, Any], strength: float, outcome: Outcome) -> None:
    branched: dict[str, list[Patch]] = defaultdict(list)
    ordinary = {}
    for target, value in loaded.items():
        key = target_key(target)
        patch = Patch(strength, value, 1.0, *(() if isinstance(target, str) else target[1:]))
        weight = unpatched_weight(patcher, key)
        shape = comfy.lora.calculate_shape(patcher.patches.get(key, []), weight, key)
        if not fits(patch, shape):
            outcome.misfits.add(key)
            continue
        if not isinstance(weight, QuantizedTensor):
            outcome.patched.add(key)
        elif not layer_of(patcher, key):
            foreign = "a stock loader (put Apply W6A8 first)" if layout.is_six_bit(weight) else "another format"
            outcome.merged[foreign].add(key)
        elif reason := obstacle(patch, weight.shape):
            outcome.merged[reason].add(key)
        else:
            outcome.branched.add(key)
            branched[key].append(patch)
            continue
        ordinary[target] = value
    if ordinary:
        patcher.add_patches(ordinary, strength)
    if branched:
        add_branches(patcher, branched)


def load_lora(
    model: Any, clip: Any, tensors: dict[str, Tensor], strength_model: float, strength_clip: float, name: str = ""
) -> tuple[Any, Any, Outcome]:
    """Clones of `model` and `clip`, either of which may be None, with the LoRA. `name` is for messages."""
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
    for subject, strength in ((model, strength_model), (clip, strength_clip)):
        if subject is not None:
            present = compat.patcher_of(subject).model.state_dict().keys()
            own = {target: value for target, value in loaded.items() if target_key(target) in present}
            found |= own.keys()
            if own and strength:
                subject = subject.clone()
                _apply(compat.patcher_of(subject), own, strength, outcome)
        results.append(subject)
    outcome.unmatched = watched.unread | {target_key(target) for target in loaded.keys() - found}

    remedy = "Choose a LoRA for this model, and connect the CLIP if the LoRA is for the text encoder"
    if not found:
        example = f", such as {min(tensors)!r}," if tensors else ""
        raise W6A8Error(f"none of its {len(tensors)} keys{example} matches the model", remedy, file=name)
    if outcome.misfits and not (outcome.branched or outcome.patched or outcome.merged):
        raise W6A8Error("it is for a weight of another shape", remedy, file=name, layer=min(outcome.misfits))
    return results[0], results[1], outcome
