"""The header of a GGUF file.

The gguf library's reader maps the whole file, makes several arrays for each token of a vocabulary, and
believes any count. This one reads the header alone, within limits.
"""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..bounded_json import PAST_LIMIT
from ..errors import DOWNLOAD, W6A8Error
from ..files.safetensors_io import MAX_HEADER_BYTES, MAX_TENSORS, check_tensor_count, is_shape

MAX_STRINGS = 1_000_000  # in all arrays; the largest vocabularies have 0.8 million tokens and merges
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


class Place(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    kind: int
    offset: int


class Header(NamedTuple):
    fields: dict[str, Any]  # text is bytes, and arrays of numbers are numpy's
    tensors: dict[str, Place]


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.size = file, size
        self.position = self.strings = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MAX_HEADER_BYTES:
            raise W6A8Error(f"its header is past the limit of {MAX_HEADER_BYTES:,} bytes", PAST_LIMIT)
        if self.position > self.size:
            raise W6A8Error(f"it is cut short inside its header, at {self.size:,} bytes", DOWNLOAD)
        return self.file.read(count)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def text(self) -> bytes:
        return self.take(int.from_bytes(self.take(8), "little"))

    def name(self) -> str:
        return self.text().decode(errors="replace")

    def value(self) -> Any:
        kind = self.number("I")
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind in _NUMBERS:
                dtype = np.dtype(f"<{_NUMBERS[kind]}")
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
            if kind == _STRING:
                self.strings += count
                if self.strings > MAX_STRINGS:
                    raise W6A8Error(f"its header has more than the limit of {MAX_STRINGS:,} strings", PAST_LIMIT)
                return [self.text() for _ in range(count)]
        raise W6A8Error(f"its GGUF header is damaged: it has a value or a nested array of type {kind}", DOWNLOAD)

    def place(self) -> Place:
        shape = tuple(np.frombuffer(self.take(8 * min(self.number("I"), 17)), "<u8").tolist()[::-1])
        if not is_shape(shape):
            raise W6A8Error("its GGUF header is damaged: a tensor has an impossible size", DOWNLOAD)
        return Place(shape, self.number("I"), self.number("Q"))


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        reader = _Reader(file, path.stat().st_size)
        reader.take(4)
        if (version := reader.number("I")) not in (2, 3):
            raise W6A8Error(f"it is GGUF version {version}, and this pack reads 2 and 3", "Use a newer file")
        tensor_count, field_count = reader.number("Q"), reader.number("Q")
        check_tensor_count(tensor_count)
        if field_count > MAX_TENSORS:
            raise W6A8Error(f"its header has {field_count:,} fields, past the limit of {MAX_TENSORS:,}", PAST_LIMIT)
        fields = {reader.name(): reader.value() for _ in range(field_count)}
        tensors = {reader.name(): reader.place() for _ in range(tensor_count)}
    alignment = fields.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or len(tensors) != tensor_count:
        raise W6A8Error("its GGUF header is damaged: a name comes twice, or the alignment is no size", DOWNLOAD)
    start = -(-reader.position // alignment) * alignment
    return Header(fields, {name: place._replace(offset=start + place.offset) for name, place in tensors.items()})
