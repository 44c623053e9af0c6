"""Read and write safetensors files one tensor at a time.

The safetensors library maps the whole file, which Windows charges against commit memory, and it
has no incremental writer.
"""

from __future__ import annotations

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bounded_json import PAST_LIMIT, parse_object
from ..errors import DOWNLOAD, W6A8Error, errors_at
from ..formats.entry import CPU, Spec
from . import output_file, transfer
from .behind import Stream, behind

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 100_000
_ALIGNMENT = 64  # that of an allocated tensor, which a mapped one then has too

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


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise W6A8Error(f"it has {count:,} tensors, past the limit of {MAX_TENSORS:,}", PAST_LIMIT)


def is_shape(sizes: Sequence[object]) -> bool:
    """Whether torch can make a tensor of these sizes, even an empty one."""
    whole = [max(size, 1) for size in sizes if type(size) is int and size >= 0]
    return len(whole) == len(sizes) <= 16 and math.prod(whole) < 1 << 48


def check_places(places: Iterable[tuple[int, int]], size: int) -> None:
    """Each tensor's offset and length, against the others and the size of the file."""
    end = 0
    for offset, nbytes in sorted(places):
        if nbytes and offset < end:
            raise W6A8Error("its header is damaged: two tensors overlap", DOWNLOAD)
        end = max(end, offset + nbytes)
    if end > size:
        raise W6A8Error(f"it is cut short: {size:,} of {end:,} bytes", DOWNLOAD)


def _locate(name: str, entry: Any, data_start: int) -> tuple[Spec, int]:
    try:
        name.encode()  # JSON can spell halves of characters, which other readers refuse
        (begin, end), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
        if is_shape(shape) and is_shape([begin]):
            spec = Spec(shape, DTYPES[dtype])
            if end - begin == spec.nbytes:
                return spec, data_start + begin
    except (ValueError, TypeError, KeyError) as error:
        raise W6A8Error(f"its safetensors header is damaged at {name!a:.200} ({error!a:.80})", DOWNLOAD) from None
    raise W6A8Error(f"its safetensors header gives {name!a:.200} an impossible size", DOWNLOAD)


def is_safetensors(path: Path) -> bool:
    """By its first bytes, whatever its name: a length, and the start of a JSON object."""
    with path.open("rb") as file:
        return file.read(9)[7:] == b"\0{"


def _read_header(path: Path) -> Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{":
            raise W6A8Error("this is not a safetensors file", DOWNLOAD)
        if length > MAX_HEADER_BYTES:
            raise W6A8Error(f"its header has {length:,} bytes, past the limit of {MAX_HEADER_BYTES:,}", PAST_LIMIT)
        check_places([(8, length)], size)
        file.seek(8)
        raw = file.read(length)
    check_tensor_count(raw.count(b'"data_offsets"'))
    entries = parse_object(raw, "its safetensors header", DOWNLOAD)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise W6A8Error("its safetensors header has metadata that is not text", DOWNLOAD)
    check_tensor_count(len(entries))
    tensors = {name: _locate(name, entry, 8 + length) for name, entry in entries.items()}
    check_places(((offset, spec.nbytes) for spec, offset in tensors.values()), size)
    return Header(dict(sorted(tensors.items(), key=lambda item: item[1][1])), metadata)


def read_header(path: Path) -> Header:
    with errors_at(path):
        return _read_header(path)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def read_tensor(path: Path, spec: Spec, offset: int, near: torch.device = CPU) -> Tensor:
    """Straight onto `near`, where that is faster than by way of RAM."""
    direct = transfer.is_worthwhile(near, spec.nbytes)
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device=near if direct else CPU)
    if not spec.nbytes:
        return tensor
    with path.open("rb") as file:
        file.seek(offset)
        if (transfer.read_into(file, tensor) if direct else file.readinto(_bytes_of(tensor))) != spec.nbytes:
            raise W6A8Error("it became shorter while it was read", "Wait for the download to end", file=path)
    return tensor


def checksum(tensor: Tensor) -> str:
    return f"{zlib.crc32(_bytes_of(tensor) if tensor.numel() else b''):08x}"


def _file_order(specs: Mapping[str, Spec]) -> list[str]:
    """As they are made, but the format allows no gaps: those that would misalign the next go last, widest first."""
    return sorted(specs, key=lambda name: 16 - specs[name].dtype.itemsize if specs[name].nbytes % _ALIGNMENT else 0)


def _header_text(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in _file_order(specs):
        spec, start, end = specs[name], end, end + specs[name].nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    return text + b" " * (-(8 + len(text)) % _ALIGNMENT)


def file_size(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> int:
    return 8 + len(_header_text(specs, metadata)) + sum(spec.nbytes for spec in specs.values())


def require_readable(path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> None:
    """Refuse to make a file that `read_header` would refuse. A quantized layer has up to five tensors for one."""
    try:
        check_tensor_count(len(specs))
        if len(text := _header_text(specs, metadata)) > MAX_HEADER_BYTES:
            raise W6A8Error(f"its header has {len(text):,} bytes, past the limit of {MAX_HEADER_BYTES:,}", PAST_LIMIT)
        parse_object(text, "its header", PAST_LIMIT)
    except W6A8Error as error:
        problem = f"the result could not be read again: {error.problem}"
        raise W6A8Error(problem, "Leave some layers as they are, with the keep option", file=path) from None


def _in_file_order(specs: Mapping[str, Spec], tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A tensor that comes before its turn waits in RAM."""
    due, early = _file_order(specs)[::-1], {}
    for name, tensor in tensors:
        if (tensor.shape, tensor.dtype) != specs[name]:
            raise RuntimeError(f"{name} was planned as {specs[name]}: got {tensor.shape}, {tensor.dtype}")
        early[name] = tensor.detach().cpu()
        while due and due[-1] in early:
            yield due[-1], early.pop(due.pop())
    if due:
        raise RuntimeError(f"{due[-1]} was planned but never made")


FinalMetadata = Callable[[dict[str, str]], Mapping[str, str]]  # from the checksum of each tensor


def write(
    path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str], tensors: Iterable[tuple[str, Tensor]],
    replace: bool = True, final_metadata: FinalMetadata | None = None, durable: bool = True,
) -> None:  # fmt: skip
    """Write front to back: NTFS would fill a gap with zeros first. `path` appears only once it is whole.

    `tensors` should come in the order of `specs`. With `final_metadata`, `metadata` only reserves the room.
    """
    require_readable(path, specs, metadata)
    room = len(_header_text(specs, metadata))
    output = output_file.create(path, file_size(specs, metadata), replace, durable)
    with output as file, ThreadPoolExecutor(1, "w6a8-sum") as summer:
        file.write(bytes(8 + room))
        checksums = {}
        for name, tensor in _in_file_order(specs, tensors):
            summed = summer.submit(checksum, tensor)
            if tensor.numel():
                file.write(_bytes_of(tensor))
            checksums[name] = summed.result()
        text = _header_text(specs, final_metadata(checksums) if final_metadata else metadata)
        if len(text) > room:
            raise RuntimeError(f"the header was planned as {room} bytes: got {len(text)}")
        file.seek(0)
        file.write(room.to_bytes(8, "little") + text.ljust(room))


def write_behind(
    path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str], tensors: Stream, ahead: int = 1
) -> None:
    """`write` on another thread, while up to `ahead` more tensors are made on the CPU."""
    with contextlib.closing(tensors), behind(partial(write, path, specs, metadata), ahead) as writer:
        for item in tensors:
            writer.hand(item)
            if writer.outcome.done():
                break
    writer.outcome.result()
