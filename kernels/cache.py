"""Compiled kernels and tuning results on disk. A damaged or read-only cache only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from functools import cache
from pathlib import Path

from .log import warn_once


def folder() -> Path:
    if chosen := os.environ.get("COMFY_W6A8_CACHE"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "comfy-w6a8")


@cache
def _code_digest() -> bytes:
    sources = sorted(p for p in Path(__file__).parent.rglob("*") if p.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _path(key: str) -> Path:
    return folder() / hashlib.sha256(_code_digest() + key.encode()).hexdigest()[:32]


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def store(key: str, value: bytes) -> None:
    partial = folder() / f"{uuid.uuid4().hex}.partial"
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(value).digest() + value)
        partial.replace(_path(key))
    except OSError as error:
        warn_once(
            f"cannot write to {folder()} ({error.strerror}), so kernels are compiled and tuned at every start. "
            "Set COMFY_W6A8_CACHE to a writable folder."
        )
        with contextlib.suppress(OSError):
            partial.unlink()
