"""Turn what the user typed (a file, a folder or a Hugging Face id) into model files."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import W6A8Error

SUFFIXES = (".safetensors", ".sft")
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inner>.+))?")


class Found(NamedTuple):
    path: Path
    name: Path  # for the output: relative, without a suffix


def _is_model(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _download(repository: str, inner: str | None) -> Found:
    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        name = PurePosixPath(inner).stem if inner else repository.partition("/")[2]
        if inner is None:
            files = [file for file in list_repo_files(repository) if _is_model(file)]
            choices = [file for file in files if "/" not in file] or files
            if len(choices) != 1:
                remedy = f"Name one, as in {repository}/{choices[0]}" if choices else "Choose another repository"
                raise W6A8Error(f"the repository has {len(choices)} model files", remedy, file=repository)
            inner = choices[0]
        return Found(Path(hf_hub_download(repository, inner)), Path(name))
    except W6A8Error:
        raise
    except Exception as error:  # each version of the hub client has its own HTTP library
        reason = str(error).strip().partition("\n")[0]
        raise W6A8Error(
            f"there is no such file or folder, and Hugging Face did not serve it ({reason})",
            "Check the name; for a gated model, run `hf auth login`",
            file=repository if inner is None else f"{repository}/{inner}",
        ) from None


def find(text: str) -> list[Found]:
    path = Path(text).expanduser()
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if _is_model(file.name) and not file.is_dir())
        if not files:
            raise W6A8Error(
                "the folder holds no model file", f"Give a folder with {' or '.join(SUFFIXES)} files", file=text
            )
        return [Found(file, file.relative_to(path).with_suffix("")) for file in files]
    if path.exists():
        return [Found(path, Path(path.stem))]
    # A mistyped local path is not sent to the hub.
    hub = _HUB_ID.fullmatch(text)
    if hub and not _is_model(hub["repository"]) and not Path(path.parts[0]).exists():
        return [_download(hub["repository"], hub["inner"])]
    raise W6A8Error("there is no such file or folder", "Check the path", file=text)
