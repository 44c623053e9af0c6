"""Checksums: of a result's tensors, so that damage is neither run nor passed on, and of whole sources, for reruns."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...kernels import cache
from ..errors import REDOWNLOAD, W6A8Error, listed
from . import record, safetensors_io

_CHUNK = 1 << 22
_THREADS = min(os.cpu_count() or 1, 8)  # zlib releases the GIL, and does 2.6 GB/s on each
_SOUND = b"sound"

Advance = Callable[[int], None]  # takes the bytes of each tensor that is checked; it may raise to cancel


class _Place(NamedTuple):
    path: Path
    offset: int
    nbytes: int


def file_state(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is written to, or replaced by another. None once it is gone."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _crc32(place: _Place) -> str:
    crc = 0
    with place.path.open("rb") as file:
        file.seek(place.offset)
        for start in range(0, place.nbytes, _CHUNK):
            crc = zlib.crc32(file.read(min(_CHUNK, place.nbytes - start)), crc)
    return f"{crc:08x}"


def _compare(places: dict[str, _Place], checksums: dict[str, str], advance: Advance) -> None:
    if lost := [name for name in checksums if name not in places]:
        raise W6A8Error(f"it lacks {listed(lost)}, which it was written with", REDOWNLOAD)
    if added := [name for name in places if name not in checksums]:
        raise W6A8Error(f"it has {listed(added)}, which it was not written with", REDOWNLOAD)

    damaged = []
    readers = ThreadPoolExecutor(_THREADS, "w6a8-check")
    try:
        for name, found in zip(places, readers.map(_crc32, places.values()), strict=True):
            if found != checksums[name]:
                damaged.append(name)
            advance(places[name].nbytes)
    finally:
        readers.shutdown(cancel_futures=True)
    if damaged:
        raise W6A8Error(f"it is damaged: the checksum is wrong for {listed(damaged)}", REDOWNLOAD)


def _states(paths: Sequence[Path]) -> list[object]:
    return [(str(path.resolve()), file_state(path)) for path in paths]


def _verdict(states: list[object], made: record.Record) -> str:
    """The key under which it is kept."""
    return f"checksums {states!a} {made.crc32!a}"


def _this_boot() -> bytes:
    """When the machine started, in minutes. If sleep or a new time of day moves it, a file is only checked again."""
    return b"%d" % ((time.time() - time.monotonic()) // 60)


def trust_until_reboot(path: Path, made: record.Record) -> None:
    """For a file that was just written. It reads as it was written, whether or not the drive has it yet."""
    cache.store(_verdict(_states([path]), made), _this_boot())


def _check(paths: Sequence[Path], advance: Advance, afresh: bool) -> record.Record | None:
    states = _states(paths)  # first, so that a later change shows
    headers = {path: safetensors_io.read_header(path) for path in paths if safetensors_io.is_safetensors(path)}
    made = record.read({key: text for header in headers.values() for key, text in header.metadata.items()})
    if made is None:
        return None

    verdict = _verdict(states, made)
    if cache.load(verdict) in (_SOUND, _this_boot()):
        if not afresh:
            return made
        cache.store(verdict, b"")

    places = {
        name: _Place(path, offset, spec.nbytes)
        for path, header in headers.items()
        for name, (spec, offset) in header.tensors.items()
    }
    _compare(places, made.crc32, advance)
    cache.store(verdict, _SOUND)
    return made


def require_sound(
    paths: Sequence[Path], advance: Advance = lambda nbytes: None, afresh: bool = False
) -> record.Record | None:
    """Raises unless the files of one model hold just what this pack wrote. Returns their record, if they have one.

    A good verdict is kept until a file's size or times change. `afresh` also finds what a drive has lost since.
    """
    try:
        return _check(paths, advance, afresh)
    except W6A8Error as error:
        raise error.at(paths[0]) from None
    except OSError as error:
        raise W6A8Error(f"reading it failed ({error})", "Check the drive", file=paths[0]) from None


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
