"""What a source itself says of its licence and of its home. Nothing is inferred from a model's name or family."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..sources.base import Source

_HEADER_KEY = re.compile(r"(?:modelspec\.)?licen[cs]e(_name|_link)?", re.IGNORECASE)
_CACHED_REPOSITORY = re.compile(r"models--(\w[\w.-]*?)--(\w[\w.-]*)")
_MODEL_FOLDER_MARKS = ("config.json", "model_index.json")
_MOST_CARD_BYTES = 100_000  # that are read. The front matter comes first


@dataclass(frozen=True)
class Licence:
    stated_in: str  # "model card" or "header"
    text: str  # an identifier of Hugging Face's, a name, or all of the terms
    name: str
    link: str


@dataclass(frozen=True)
class Credits:
    repository: str  # on Hugging Face, where the source is in that hub's cache
    licences: list[Licence]


def _licence(stated_in: str, fields: Mapping[str, object]) -> Licence | None:
    def text(key: str) -> str:
        value = fields.get(key)
        parts = value if isinstance(value, list) else [value]
        return ", ".join(part.strip() for part in parts if isinstance(part, str))

    texts = text("license"), text("license_name"), text("license_link")
    return Licence(stated_in, *texts) if any(texts) else None


def _in_header(metadata: Mapping[str, str]) -> Licence | None:
    matches = ((_HEADER_KEY.fullmatch(key), text) for key, text in metadata.items() if text.strip())
    return _licence("header", {f"license{(match[1] or '').lower()}": text for match, text in matches if match})


def _in_card(path: Path) -> Licence | None:
    from huggingface_hub import RepoCard

    try:
        with path.open("rb") as file:
            start = file.read(_MOST_CARD_BYTES)
        text = start.decode("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        fields = RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except Exception:  # no card, or no YAML. The model card then says that no licence was found
        return None
    return _licence("model card", fields)


def _home(file: Path) -> tuple[Path | None, str]:
    """The folder whose README.md is about this model, and its repository. One among many models could be anyone's."""
    for folder in file.parents:
        if folder.parent.name == "snapshots" and (match := _CACHED_REPOSITORY.fullmatch(folder.parent.parent.name)):
            return folder, "/".join(match.groups())
    if (file.parent.parent / "model_index.json").is_file():  # a part of a diffusers pipeline
        return file.parent.parent, ""
    is_model_folder = any((file.parent / mark).is_file() for mark in _MODEL_FOLDER_MARKS)
    return file.parent if is_model_folder else None, ""


def credits_of(source: Source) -> Credits:
    folder, repository = _home(source.files[0].absolute())
    licences = (_in_card(folder / "README.md") if folder else None, _in_header(source.metadata))
    return Credits(repository, [licence for licence in licences if licence])
