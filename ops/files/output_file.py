"""A large file on its way to its name: written as NAME.xxxxxxxx.partial, and renamed only once it is whole."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import W6A8Error

RETRY_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.5)  # a virus scanner holds a new file for a moment

if sys.platform == "win32":

    def _lock(file: BinaryIO) -> None:
        """Windows itself refuses to delete a file that is open."""

    def _rename_new(partial: Path, path: Path) -> None:
        partial.rename(path)

else:
    import fcntl

    def _lock(file: BinaryIO) -> None:
        """Raises while another process or thread holds the file. The lock ends with its holder."""
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _rename_new(partial: Path, path: Path) -> None:
        try:
            os.link(partial, path)  # unlike a rename, it never replaces
        except OSError:  # the name is taken, or the file system has no links
            if os.path.lexists(path):
                raise FileExistsError(path) from None
            partial.rename(path)
        else:
            partial.unlink(missing_ok=True)


def _header(file: BinaryIO) -> bytes:
    """A writer fills in the header last, so this is empty for a file that is not whole."""
    return file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27))


def clear_leftovers(path: Path) -> None:
    """Remove what killed runs left of `path`. Live partial files stay, and so does a whole one that `path` is not."""
    for leftover in path.parent.glob(f"{glob.escape(path.name)}.????????.partial"):
        with contextlib.suppress(OSError):
            with leftover.open("rb") as file:
                _lock(file)
                if header := _header(file):
                    with path.open("rb") as finished:
                        if header != _header(finished):
                            continue
            leftover.unlink()


def _unwritable(path: Path, error: OSError) -> W6A8Error:
    remedy = "Check the free space and permissions, and close programs that use it"
    return W6A8Error(f"writing it failed ({error})", remedy, file=path)


def make_room(path: Path, size: int, taken: int = 0) -> None:
    """Make the folder of `path`, and refuse if its disk cannot take `size` bytes beside `taken` for other files."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_leftovers(path)
        free = shutil.disk_usage(path.parent).free
    except OSError as error:
        raise _unwritable(path, error) from None
    if free < size + taken:
        others = f", of which the other sizes take {taken:,}" if taken else ""
        problem = f"it needs {size:,} bytes and the disk has {free:,} free{others}"
        raise W6A8Error(problem, "Free some space or choose another disk", file=path)


def _rename(partial: Path, path: Path, replace: bool) -> None:
    rename = os.replace if replace else _rename_new
    for pause in RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return rename(partial, path)
        time.sleep(pause)
    return rename(partial, path)


def _publish(partial: Path, path: Path, replace: bool) -> None:
    try:
        _rename(partial, path, replace)
    except OSError as error:
        kept = path.with_name(f"{path.stem}{partial.suffixes[-2]}{path.suffix}")
        try:
            _rename_new(partial, kept)
        except OSError:
            kept = partial
        taken = isinstance(error, FileExistsError)
        cause = "another file took this name meanwhile" if taken else f"the result could not get this name ({error})"
        remedy = "Rename the one that you want" if taken else "Close programs that use either file, then rename it"
        raise W6A8Error(f"{cause}, so the finished file is kept as {kept}", remedy, file=path) from None
    clear_leftovers(path)


@contextlib.contextmanager
def create(path: Path, size: int, replace: bool, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` when the block ends well. Only with `replace` may another have that name.

    A `durable` one is on the drive by then, and not only in the system's cache.
    """
    make_room(path, size)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # where locks do not work, `clear_leftovers` removes nothing
                _lock(file)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError):
            raise _unwritable(path, error) from None
        raise
    _publish(partial, path, replace)
