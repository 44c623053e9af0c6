"""Checksums: of whole sources, by which a rerun knows its result, and of each tensor of a result."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import W6A8Error
from ..formats import REDOWNLOAD
from . import safetensors_io
from .record import Record

_CHUNK = 1 << 22
_SHOWN = 5


def sha256(path: Path, stopped: Callable[[], bool] = lambda: False) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while not stopped() and (chunk := file.read(_CHUNK)):
                digest.update(chunk)
    except OSError as error:
        raise W6A8Error(f"reading it failed ({error})", "Check the drive", file=path) from None
    return digest.hexdigest()


@contextlib.contextmanager
def hashing(paths: Sequence[Path]) -> Iterator[Callable[[], list[str]]]:
    """Hash files beside other work. Gives a function that waits for the digests."""
    stop = threading.Event()
    with ThreadPoolExecutor(1, "w6a8-hash") as hasher:
        digests = [hasher.submit(sha256, path, stop.is_set) for path in paths]
        try:
            yield lambda: [digest.result() for digest in digests]
        finally:
            stop.set()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def check_tensors(path: Path, record: Record, advance: Callable[[int], None] = lambda nbytes: None) -> None:
    """Raises unless the file has just the tensors that were written, bit for bit."""
    tensors = safetensors_io.read_header(path).tensors
    if lost := [name for name in record.crc32 if name not in tensors]:
        raise W6A8Error(f"it lacks {_listed(lost)}, which it was written with", REDOWNLOAD, file=path)
    if added := [name for name in tensors if name not in record.crc32]:
        raise W6A8Error(f"it has {_listed(added)}, which it was not written with", REDOWNLOAD, file=path)
    damaged = []
    for name, (spec, offset) in tensors.items():
        if safetensors_io.checksum(safetensors_io.read_tensor(path, spec, offset)) != record.crc32[name]:
            damaged.append(name)
        advance(spec.nbytes)
    if damaged:
        raise W6A8Error(f"it is damaged: the checksum is wrong for {_listed(damaged)}", REDOWNLOAD, file=path)
