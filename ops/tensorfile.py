"""Read and write safetensors files one tensor at a time.

The safetensors library maps the whole file, which Windows charges against commit memory, and it
has no incremental writer.
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import W6A8Error
from .formats import Spec

MAX_HEADER_BYTES = 100_000_000
_DOWNLOAD = "Download the file again"

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Header(NamedTuple):
    tensors: dict[str, tuple[Spec, int]]  # with each one's offset in the file, in file order
    metadata: dict[str, str]


def _locate(entry: Any, data_start: int) -> tuple[Spec, int]:
    begin, end = entry["data_offsets"]
    spec = Spec(tuple(entry["shape"]), DTYPES[entry["dtype"]])
    if any(type(number) is not int or number < 0 for number in (begin, *spec.shape)) or end - begin != spec.nbytes:
        raise ValueError(entry)
    return spec, data_start + begin


def read_header(path: Path) -> Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= min(MAX_HEADER_BYTES, size - 8):
            raise W6A8Error("this is not a safetensors file, or only the start of one", _DOWNLOAD, file=path)
        raw = file.read(length)
    try:
        entries = json.loads(raw)
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {name: _locate(entry, 8 + length) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise W6A8Error("its safetensors header is damaged", _DOWNLOAD, file=path) from None
    needed = max((offset + spec.nbytes for spec, offset in tensors.values()), default=0)
    if needed > size:
        raise W6A8Error(f"it is cut short: {size:,} of {needed:,} bytes", _DOWNLOAD, file=path)
    return Header(dict(sorted(tensors.items(), key=lambda item: item[1][1])), metadata)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def read_tensor(path: Path, spec: Spec, offset: int) -> Tensor:
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(offset)
        if spec.nbytes and file.readinto(_bytes_of(tensor)) != spec.nbytes:
            raise W6A8Error("it became shorter while it was read", "Wait for the download to end", file=path)
    return tensor


def _lay_out(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int], int]:
    """The header, each tensor's offset in the file, and the size of the file."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    starts, end = {}, 0
    # Widest types first: every tensor is then aligned, with none of the gaps that the format forbids.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + spec.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # a mapped tensor is then aligned like an allocated one
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}, len(header) + end


def file_size(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> int:
    return _lay_out(specs, metadata)[2]


def write(
    path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Write `tensors`, which may come in any order. `path` appears only once it is whole."""
    header, offsets, size = _lay_out(specs, metadata)
    if len(header) > MAX_HEADER_BYTES:
        raise W6A8Error("its header would pass the 100 MB that safetensors allows", "Remove metadata", file=path)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(f"{glob.escape(path.name)}.????????.partial"):
            leftover.unlink()
        if (free := shutil.disk_usage(path.parent).free) < size:
            problem = f"it needs {size:,} bytes and the disk has {free:,} free"
            raise W6A8Error(problem, "Free some space or choose another disk", file=path)
        try:
            with partial.open("wb") as file:
                file.write(header)
                for name, tensor in tensors:
                    if (tensor.shape, tensor.dtype) != specs[name]:
                        raise RuntimeError(f"{name} was planned as {specs[name]}: got {tensor.shape}, {tensor.dtype}")
                    file.seek(offsets.pop(name))
                    if tensor.numel():
                        file.write(_bytes_of(tensor.detach().cpu()))
                if offsets:
                    raise RuntimeError(f"{next(iter(offsets))} was planned but never made")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise W6A8Error(
            f"writing it failed ({error})",
            "Check the free space and permissions, and close programs that use it",
            file=path,
        ) from None
