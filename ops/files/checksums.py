"""The SHA-256 of whole sources, by which a rerun knows its result."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import W6A8Error

_CHUNK = 1 << 22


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
