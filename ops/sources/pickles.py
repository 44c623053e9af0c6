"""`.ckpt`, `.pt` and `.bin` files, through torch's weights-only loader, which runs none of their code."""

from __future__ import annotations

import pickle
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from ..bounded_json import PAST_LIMIT
from ..errors import DOWNLOAD, Note, W6A8Error
from ..files import safetensors_io
from ..formats import Entry, Spec
from .base import Source

MAX_PICKLE_BYTES = 16_000_000  # what lists the tensors, at about 150 bytes each
_WRAPPERS = ("state_dict", "module", "model")


class _Ignored:
    """Stands in for the training callback that Stable Diffusion checkpoints name."""


def _can_stream(path: Path) -> bool:
    """Whether each tensor lies in the file as plain little-endian bytes."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
        file.seek(max(path.stat().st_size - 128, 0))
        end = file.read()
    # A ZIP64 end record gives the count, which spares reading a directory that is past the limit.
    if (record := end.rfind(b"PK\x06\x06")) >= 0:
        safetensors_io.check_tensor_count(int.from_bytes(end[record + 32 : record + 40], "little"))
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") and member.file_size > MAX_PICKLE_BYTES for member in members):
            raise W6A8Error(f"its list of tensors is past the limit of {MAX_PICKLE_BYTES:,} bytes", PAST_LIMIT)
        orders = {archive.open(member).read(8) for member in members if member.filename.endswith("/byteorder")}
    return orders <= {b"little"} and all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _load(path: Path) -> dict[str, Tensor]:
    callback = "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"
    with torch.serialization.safe_globals([(_Ignored, callback)]), path.open("rb") as file:
        state: Any = torch.load(file, map_location="cpu", weights_only=True)
    if isinstance(state, dict):
        inner = [state.get(key) for key in (state if len(state) == 1 else _WRAPPERS)]
        state = next((value for value in inner if isinstance(value, dict)), state)
    items = state.items() if isinstance(state, dict) else ()
    tensors = {name: value for name, value in items if isinstance(name, str) and isinstance(value, Tensor)}
    if not tensors:
        raise W6A8Error("it holds no named tensors", "Give the file with the model's weights")
    for name, tensor in tensors.items():
        if tensor.dtype not in safetensors_io.DTYPES.values() or tensor.layout != torch.strided:
            raise W6A8Error(f"{name} is a kind of tensor that safetensors cannot hold", "Export plain weights")
    return tensors


def _read_view(path: Path, spec: Spec, strides: tuple[int, ...], start: int, near: torch.device) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(spec.shape, strides, strict=True))
    flat = safetensors_io.read_tensor(path, Spec((span if spec.nbytes else 0,), spec.dtype), start)
    return flat.as_strided(spec.shape, strides).contiguous()


def _streamed(path: Path, fake: Any) -> Entry:
    spec = Spec(tuple(fake.shape), fake.dtype)
    start = fake.untyped_storage()._checkpoint_offset + fake.storage_offset() * fake.element_size()
    return Entry(spec, partial(_read_view, path, spec, fake.stride(), start))


def _entries(path: Path, notes: list[Note]) -> dict[str, Entry]:
    if _can_stream(path):
        with FakeTensorMode():  # torch then reads no data, and notes where each storage lies
            fakes = _load(path)
        return {name: _streamed(path, fake) for name, fake in fakes.items()}
    notes.append(Note(f"{path.name} is read into RAM whole: it is compressed, or in torch's old format."))
    return {name: Entry.of(tensor.detach().contiguous()) for name, tensor in _load(path).items()}


def read(paths: list[Path]) -> Source:
    source = Source("", {})
    for path in paths:
        try:
            entries = _entries(path, source.notes)
        except W6A8Error as error:
            raise error.at(path) from None
        except Exception as error:  # a damaged pickle raises every type there is
            code = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
            if code:
                problem = f"loading it would run code ({code[1]})"
                raise W6A8Error(problem, "Use the model's .safetensors version", file=path) from None
            reason = str(error).strip().partition("\n")[0][:120]
            problem = f"it is cut short, damaged or no PyTorch checkpoint ({reason})"
            raise W6A8Error(problem, DOWNLOAD, file=path) from None
        for name, entry in entries.items():
            source.add(name, entry)
    return source
