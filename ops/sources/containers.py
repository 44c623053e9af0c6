"""Files to named tensors. A kind of file is one row, and is known by its first bytes rather than its name."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PureWindowsPath

from ..errors import DOWNLOAD, W6A8Error
from ..files import safetensors_io
from ..files.integrity import file_state
from ..formats import Entry, Spec
from . import gguf_model, pickles, shards
from .base import Source
from .side_files import beside, read_json, refuse_stand_ins


def _safetensors(paths: list[Path]) -> Source:
    source = Source("", {})
    for path in paths:
        header = safetensors_io.read_header(path)
        source.metadata |= header.metadata
        for name, (spec, offset) in header.tensors.items():
            last = offset + spec.nbytes - spec.dtype.itemsize
            peek = partial(safetensors_io.read_tensor, path, Spec((), spec.dtype), last)
            place = (path, name) if path.suffix.lower() in shards.SAFETENSORS else None  # ComfyUI goes by the suffix
            source.add(
                name, Entry(spec, partial(safetensors_io.read_tensor, path, spec, offset), peek=peek, place=place)
            )
    return source


# The first row that matches wins: a safetensors file starts with a length, which can look like anything.
CONTAINERS: dict[bytes, Callable[[list[Path]], Source]] = {
    rb"GGUF.\0\0\0": gguf_model.read,
    rb".{7}\0\{": _safetensors,
    rb"PK\x03\x04|\x80[\x02-\x05]": pickles.read,
}


def _reader(path: Path) -> Callable[[list[Path]], Source]:
    start = refuse_stand_ins(path)
    for pattern, reader in CONTAINERS.items():
        if re.match(pattern, start, re.DOTALL):
            return reader
    problem = f"this is not a safetensors, GGUF or PyTorch file: it starts with {start[:40]!r}"
    raise W6A8Error(problem, f"{DOWNLOAD}, or give the model's own file", file=path)


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise W6A8Error("this index has no weight_map of tensors and shards", DOWNLOAD, file=index)
    safetensors_io.check_tensor_count(len(places))
    for name in set(places.values()):
        # By name, not by where links lead: the Hugging Face cache links every shard to another folder.
        parsed = PureWindowsPath(name)
        if parsed.anchor or ":" in name or "\0" in name or any(not part.strip(". ") for part in parsed.parts):
            problem = f"it names the shard {name!r}, which is outside its folder"
            raise W6A8Error(problem, "Get the model from a source that you trust", file=index)
    return places


def _index_of(path: Path) -> Path | None:
    if shards.is_index(path.name):
        return path
    whole = shards.whole_name(path.name)
    if whole.name == path.name:
        return None
    indexes = (file for file in path.parent.iterdir() if shards.is_index(file.name))
    return next((index for index in indexes if shards.whole_name(index.name) == whole), None)


def _shard(path: Path, name: str) -> Path:
    if found := beside(path, name):
        return found
    raise W6A8Error(f"its shard {name} is missing", "Download that file into the same folder", file=path)


def read(path: Path) -> Source:
    if path.is_symlink() and shards.whole_name(path.resolve().name).name != path.resolve().name:
        path = path.resolve()  # only the target's name says that it is a shard or an index
    path.stat()
    index = _index_of(path)
    places = _weight_map(index) if index else {}
    paths = [_shard(index or path, name) for name in sorted(set(places.values())) or shards.numbered_set(path.name)]
    states = {file: file_state(file) for file in ([index, *paths] if index else paths)}
    readers = [_reader(file) for file in paths]
    source = readers[0](paths)
    source.name, source.files, source.states = str(path), [*states, *source.files], states | source.states
    source.file_name = shards.whole_name(path.name).name
    if absent := next((name for name in places if name not in source.tensors), None):
        problem = f"the index lists {absent}, which {places[absent]} does not hold"
        raise W6A8Error(problem, "Download the index and all shards from the same version of the model")
    return source
