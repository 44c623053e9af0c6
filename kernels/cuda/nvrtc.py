"""Compile the .cu files with the NVRTC that torch ships, and keep the results on disk."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from pathlib import Path

import torch

from .. import cache as disk
from ..types import UnavailableError
from . import structs
from .arguments import ACTIVATIONS, MAX_JOINED

_SOURCES = Path(__file__).parent


@cache
def _library() -> ctypes.CDLL:
    if not torch.version.cuda or int(major := torch.version.cuda.partition(".")[0]) < 12:
        raise UnavailableError("it needs a torch built for CUDA 12 or later")
    # Importing torch has put its own copy on the search path, under this name.
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise UnavailableError(f"torch's NVRTC does not load ({error})") from None


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def _output(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def compile_source(name: str, options: list[str]) -> tuple[bytes, str]:
    """The machine code of `name`.cu, and the compiler's log."""
    # Headers go in from memory: NVRTC cannot open every path that Windows allows.
    headers = {path.name.encode(): path.read_bytes() for path in _SOURCES.glob("*.cuh")}
    activations = ", ".join(map(str.upper, ACTIVATIONS))
    constants = f"enum Activation {{ {activations} }};\nconstexpr int MAX_JOINED = {MAX_JOINED};"
    headers[b"arguments.cuh"] = f"{structs.header()}\n{constants}\n".encode()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    library, program, source = _library(), ctypes.c_void_p(), _SOURCES / f"{name}.cu"
    library.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), len(headers), texts, names
    )
    try:
        flags = [flag.encode() for flag in ("--std=c++17", "--device-as-default-execution-space", *options)]
        failed = library.nvrtcCompileProgram(program, len(flags), _strings(flags))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise UnavailableError(f"NVRTC {version()} cannot compile {source.name}: {log}")
        return _output(program, "CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def cubin(name: str, options: list[str]) -> bytes:
    # Machine code, not PTX: a driver older than torch's CUDA still loads it.
    key = repr((name, options, version()))
    if (code := disk.load(key)) is None:
        code, _ = compile_source(name, options)
        disk.store(key, code)
    return code
