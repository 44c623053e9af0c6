"""Which files are models, and which of them are the shards of one. Only names are looked at."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

SAFETENSORS = (".safetensors", ".sft")
PICKLES = (".ckpt", ".pt", ".pth", ".bin")
SUFFIXES = (*SAFETENSORS, ".gguf", *PICKLES)
_INDEX = re.compile(r"(.+)(\.safetensors|\.bin)\.index(\.\w+)?\.json", re.IGNORECASE)
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{3,5})-of-(?P<count>\d{3,5})(?P<suffix>(\.\w+)+)")


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def is_model(name: str) -> bool:
    # macOS leaves a "._" twin of every file on other systems' disks.
    return (name.lower().endswith(SUFFIXES) or is_index(name)) and not PurePosixPath(name).name.startswith("._")


def is_mmproj(name: str) -> bool:
    """The vision tower of a GGUF text encoder, and no model by itself."""
    return is_model(name) and bool(re.search(r"mmproj.*\.gguf$", PurePosixPath(name).name, re.IGNORECASE))


def whole_name(name: str) -> PurePosixPath:
    """What the model that `name` is a shard or the index of would be called as one file."""
    if index := _INDEX.fullmatch(name):
        return PurePosixPath(index[1] + (index[3] or "") + index[2])
    shard = _SHARD.fullmatch(name)
    return PurePosixPath(shard["stem"] + shard["suffix"] if shard else name)


def numbered_set(name: str) -> list[str]:
    """Every shard that a name such as model-00001-of-00002.safetensors implies, or else the name alone."""
    shard = _SHARD.fullmatch(name)
    if not shard:
        return [name]
    first = min(int(shard["number"]), 1)  # a few writers count from 0
    numbers = (str(number).zfill(len(shard["number"])) for number in range(first, int(shard["count"]) + 1))
    return [f"{shard['stem']}-{number}-of-{shard['count']}{shard['suffix']}" for number in numbers] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """One name for each model: its single file, else its index, else its first shard."""
    chosen: dict[PurePosixPath, str] = {}
    models = (name for name in names if is_model(name) and not is_mmproj(name))
    for name in sorted(models, key=lambda name: (bool(_SHARD.fullmatch(name)), name)):
        chosen.setdefault(whole_name(name), name)
    return sorted(chosen.values())
