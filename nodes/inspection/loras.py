"""The LoRAs on a model, and how each runs. A patcher holds only their parts, with no names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import folder_paths
from comfy_kitchen.tensor import QuantizedTensor

from ...ops.errors import counted
from ...ops.reports.results import Lora
from ..host.workflow import upstream
from ..patches.model_patcher import branches_of

_NAMES = "w6a8_lora_names"  # the attachment that holds a file's name by the id of each of its parts
_BESIDE, _EXACT = "beside the quantized weights", "merged into unquantized weights"


def _parts(patcher: Any) -> set[int]:
    return {id(patch[1]) for patches in patcher.patches.values() for patch in patches}


def name_patches(patcher: Any, before: Any, name: str) -> None:
    """Note that what `patcher` has more than `before` is from the file `name`."""
    held, known = _parts(before), patcher.get_attachment(_NAMES) or {}
    names = {part: known[part] for part in held & known.keys()}
    patcher.set_attachments(_NAMES, names | dict.fromkeys(_parts(patcher) - held, name))


def files_on_the_way(prompt: Mapping[str, Any], node_id: str, kind: str) -> list[str]:
    """The LoRA files that the workflow's nodes put on an input, "model" or "clip", in order."""
    known, files = set(folder_paths.get_filename_list("loras")), list[str]()
    for node in upstream(prompt, node_id, kind):
        if node["class_type"].startswith("W6A8Quantize"):  # it merges those before it
            break
        if node["inputs"].get(f"strength_{kind}") != 0:
            files[:0] = [value for value in node["inputs"].values() if isinstance(value, str) and value in known]
    return files


def _generations(patcher: Any) -> dict[int, int]:
    """For each part, how many clones back it was added. Every LoRA node adds its parts to a clone of its own."""
    generations, back = dict[int, int](), 0
    while patcher is not None:
        generations |= dict.fromkeys(_parts(patcher), back)
        patcher, back = patcher.parent, back + 1
    return generations


def _how(patch: Any, branch: Any, weight: Any) -> str:
    if branch is None:
        return "rounded into quantized weights by ComfyUI" if isinstance(weight, QuantizedTensor) else _EXACT
    if any(other.value is patch[1] for other in branch.beside):
        return _BESIDE
    if branch.merge and any(other.value is patch[1] for other in branch.merge.patches):
        noisy = f"merged and quantized again, because of {branch.merge.reason}"
        return _EXACT if branch.merge.storage.stays_dense else noisy
    return "skipped, because the shape differs"


def _described(name: str, strength: float, layers: Mapping[str, set[str]]) -> Lora:
    counts = {how: len(names) for how, names in sorted(layers.items(), key=lambda item: -len(item[1]))}
    parts = [f"{counted(count, 'layer')} {how}" for how, count in counts.items()]
    text = f"{name} at strength {strength:g}: {'; '.join(parts)}."
    return Lora(name, strength, counts, bool(counts.keys() - {_BESIDE, _EXACT}), text)


def _without_effect(patcher: Any, name: str) -> Lora:
    text = f"{name}: nothing reached the {'text encoder' if patcher.is_clip else 'model'}."
    # Many LoRAs have no part for the text encoder, so that is no warning.
    return Lora(name, 0.0, {}, not patcher.is_clip, text)


def describe(patcher: Any, files: Sequence[str] = ()) -> list[Lora]:
    """`files` name those from other loaders, where there is just one for each."""
    names, generations = patcher.get_attachment(_NAMES) or {}, _generations(patcher)
    branches, weights = branches_of(patcher), dict(patcher.model.named_parameters(remove_duplicate=False))
    groups: dict[tuple[int, str, float], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for key, patches in patcher.patches.items():
        for patch in patches:
            lora = -generations[id(patch[1])], names.get(id(patch[1]), ""), float(patch[0])
            groups[lora][_how(patch, branches.get(key), weights.get(key))].add(key.rpartition(".")[0])

    in_order = sorted(groups, key=lambda lora: lora[0])
    unnamed = [lora for lora in in_order if not lora[1]]
    others = [file for file in files if file not in names.values()]
    by_place = {lora: f"LoRA or patch {place + 1}" for place, lora in enumerate(in_order)}
    if len(others) == len(unnamed):
        by_place |= zip(unnamed, others, strict=True)
    found = [_described(lora[1] or by_place[lora], lora[2], groups[lora]) for lora in in_order]

    if len(others) <= len(unnamed) or patcher.injections or patcher.hook_patches:  # these hold LoRAs too
        return found
    idle = [f"{len(others) - len(unnamed)} of {', '.join(others)}"] if unnamed else others
    return found + [_without_effect(patcher, name) for name in idle]
