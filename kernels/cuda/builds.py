"""Compile programs in the background, each once, and load them. NVRTC runs outside the GIL."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

from . import driver, nvrtc
from .programs import SETS, architecture

# Half of the cores are left for reading and quantizing weights. More threads would only wait for the longest build.
_compilers = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 2, 1), 6), "w6a8-nvrtc")


class _Build:
    """Whichever thread needs it first compiles it, so nobody waits for its turn in the queue."""

    def __init__(self, source: str, options: list[str]) -> None:
        self._source, self._options = source, options
        self._lock = threading.Lock()
        self._result: bytes | Exception | None = None

    def code(self) -> bytes:
        with self._lock:
            if self._result is None:
                try:
                    self._result = nvrtc.cubin(self._source, self._options)
                except Exception as error:
                    self._result = error
        if isinstance(self._result, Exception):
            raise self._result
        return self._result

    def compile_unless_exiting(self) -> None:
        _compilers.submit(int)  # this raises once Python exits, which would otherwise wait for the whole queue
        self.code()


_builds: dict[tuple[str, ...], _Build] = {}


def compile_ahead(name: str, arch: int, dtype: torch.dtype) -> dict[object, _Build]:
    """Start on the builds of a set, and return at once. A failure is raised to whoever asks for the code."""
    found = {}
    for key, program in SETS[name].items():
        options = program.options(arch, dtype)
        new = _Build(program.source, options)
        found[key] = _builds.setdefault((program.source, *options), new)
        if found[key] is new:
            _compilers.submit(new.compile_unless_exiting)
    return found


@cache
def load(name: str, device: int, dtype: torch.dtype) -> dict[object, driver.Function]:
    arch = architecture(device)
    builds = compile_ahead(name, arch, dtype)
    # From the last, as the background works from the first.
    codes = {key: build.code() for key, build in reversed(builds.items())}
    return {
        key: driver.Function(codes[key], p.source, device, p.threads, p.shared, p.pdl and arch >= 90)
        for key, p in SETS[name].items()
    }
