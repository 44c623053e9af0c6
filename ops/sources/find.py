"""Turn what the user typed (a file, a folder or a Hugging Face id) into model files."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import W6A8Error
from . import shards
from .side_files import CONFIGS
from .tokenizers import TOKENIZERS

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inner>.+))?")
_GENERIC = ("model", "pytorch_model", "diffusion_pytorch_model")  # the folder has the model's name


class Found(NamedTuple):
    path: Path
    name: Path  # for the output: relative, without a suffix


def is_side_file(name: str) -> bool:
    """An index, a config or a tokenizer."""
    return shards.is_index(name) or name.lower() in (*CONFIGS, *(row.file for row in TOKENIZERS))


def _choose(names: list[str]) -> list[str]:
    """The models among the files of a folder or a repository."""
    wholes = {name: shards.whole_name(name) for name in shards.models_among(names)}
    safe = {whole.with_suffix("") for whole in wholes.values() if whole.suffix.lower() in shards.SAFETENSORS}
    # Beside a config and safetensors, a pickle is the same model again or a trainer's state.
    configured = {path.parent for path in safe} & {PurePosixPath(n).parent for n in names if n.endswith("config.json")}
    vaes = {PurePosixPath(name).parent / "vae" for name in names if name.endswith("model_index.json")}

    def is_spare(whole: PurePosixPath) -> bool:
        repeated = whole.with_suffix("") in safe or whole.parent in configured
        return whole.parent in vaes or (repeated and whole.suffix.lower() in shards.PICKLES)

    return [name for name, whole in wholes.items() if not is_spare(whole)]


def _output_name(name: str, folder: str) -> Path:
    stem = shards.whole_name(name).with_suffix("")
    return Path(folder if folder and str(stem) in _GENERIC else stem)


def _walk(folder: Path) -> list[str]:
    names, seen = [], set()
    for place, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(place)
        folders[:] = [] if real in seen else sorted(name for name in folders if not name.startswith("."))
        names += [] if real in seen else [Path(place, file).relative_to(folder).as_posix() for file in files]
        seen.add(real)
    return names


def _cached(repository: str) -> Path:
    """The folder of a repository in the hub's cache."""
    from huggingface_hub import constants, scan_cache_dir

    cache = Path(constants.HF_HUB_CACHE)
    for held in scan_cache_dir(cache).repos if cache.is_dir() else ():
        if (held.repo_type, held.repo_id) == ("model", repository) and "main" in held.refs:
            return held.refs["main"].snapshot_path
    problem = "there is no such file or folder, and it is not in the Hugging Face cache"
    raise W6A8Error(problem, "Check the name, or unset HF_HUB_OFFLINE to download it", file=repository)


def _fetch(repository: str, inner: str) -> Found:
    from huggingface_hub import constants, hf_hub_download, list_repo_files

    cached = _cached(repository) if constants.HF_HUB_OFFLINE else None
    files = _walk(cached) if cached else list_repo_files(repository)
    folder = "" if not inner or inner in files else f"{inner.rstrip('/')}/"
    within = [file.removeprefix(folder) for file in _choose(files) if file.startswith(folder)]
    choices = [inner] if inner in files else [folder + x for x in [x for x in within if "/" not in x] or within]
    if len(choices) != 1:
        remedy = f"Name one, as in {repository}/{choices[0]}" if choices else "Check the name"
        raise W6A8Error(f"it has {len(choices)} model files", remedy, file=f"{repository}/{inner}".rstrip("/"))
    whole = shards.whole_name(choices[0])
    places = (whole.parent, PurePosixPath(str(whole.parent).replace("text_encoder", "tokenizer")))
    small = {str(place / name) for place in places for name in (*CONFIGS, *(row.file for row in TOKENIZERS))}
    small.add("README.md")  # it states the licence
    towers = [file for file in files if shards.is_mmproj(file) and PurePosixPath(file).parent == whole.parent]
    if whole.suffix.lower() == ".gguf" and towers:  # one is enough, and 16 bits are the best buy
        small.add(max(towers, key=lambda file: "f16" in file.lower()))
    wanted = [file for file in files if file in small or shards.whole_name(file) == whole]
    paths = {file: cached / file if cached else hf_hub_download(repository, file) for file in wanted}
    return Found(Path(paths[choices[0]]), _output_name(whole.name, whole.parent.name or repository.partition("/")[2]))


def _download(text: str, repository: str, inner: str) -> Found:
    try:
        return _fetch(repository, inner)
    except W6A8Error:
        raise
    except Exception as error:  # each version of the hub client has its own HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise W6A8Error(
            f"there is no such file or folder, and Hugging Face did not serve it ({reason})",
            "Check the name; for a gated model, run `hf auth login`",
            file=text,
        ) from None


def find(text: str) -> list[Found]:
    path = Path(text).expanduser()
    if path.is_dir():
        if not (names := _choose(_walk(path))):
            remedy = f"Give a folder with {', '.join(shards.SUFFIXES)} files"
            raise W6A8Error("the folder holds no model file", remedy, file=text)
        return [Found(path / name, _output_name(name, Path(os.path.abspath(path)).name)) for name in names]
    if path.exists():
        is_part = shards.whole_name(path.name).name != path.name
        return [Found(path, _output_name(path.name, Path(os.path.abspath(path)).parent.name if is_part else ""))]
    if path.is_symlink():
        raise W6A8Error(f"it links to {os.readlink(path)}, which does not exist", "Repair the link", file=text)
    # A mistyped local path is not sent to the hub.
    hub = _HUB_ID.fullmatch(text)
    if hub and not shards.is_model(hub["repository"]) and not Path(path.parts[0]).exists():
        return [_download(text, hub["repository"], hub["inner"] or "")]
    raise W6A8Error("there is no such file or folder", "Check the path", file=text)
