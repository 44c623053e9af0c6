"""Load and launch kernels through the CUDA driver, with ctypes.

cuda-bindings and CuPy each come in one build per CUDA version, which a requirements file cannot
match to the user's torch. The driver is on every machine with the card, and a launch is one call.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from functools import cache, lru_cache, partial

import torch

from .structs import MapWords

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
# One CUlaunchAttribute: programmatic stream serialization, which turns on PDL.
_PDL = (ctypes.c_uint64 * 9)(6, 1)


class _Config(ctypes.Structure):
    """CUlaunchConfig."""

    __slots__ = ()
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        kind = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


def _aligned(size: int) -> ctypes.Array[ctypes.c_char]:
    buffer = ctypes.create_string_buffer(size + 128)
    return (ctypes.c_char * size).from_buffer(buffer, -ctypes.addressof(buffer) % 128)


_thread = threading.local()


def _make_current(device: int) -> None:
    """Torch makes its context current only at a thread's first real CUDA call, which may not have come yet."""
    if getattr(_thread, "device", None) != device:
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        _check(library().cuDeviceGet(ctypes.byref(handle), device))
        _check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
        _check(library().cuCtxSetCurrent(context))
        _thread.device = device


class Function:
    """A kernel on one device, which must be torch's current one. Its argument is one struct."""

    def __init__(self, code: bytes, name: str, device: int, threads: int, shared: int, pdl: bool) -> None:
        _make_current(device)
        module, self.handle = ctypes.c_void_p(), ctypes.c_void_p()
        _check(library().cuModuleLoadData(ctypes.byref(module), code))
        _check(library().cuModuleGetFunction(ctypes.byref(self.handle), module, name.encode()))
        _check(library().cuFuncSetAttribute(self.handle, _MAX_DYNAMIC_SHARED_BYTES, shared))
        self.device, self.threads, self.shared, self.pdl = device, threads, shared, pdl


class Launch:
    """A kernel with its grid and its argument, whose fields may be set again between calls. It is for one thread."""

    def __init__(self, function: Function, grid: tuple[int, int], threads: int = 0, shared: int = 0) -> None:
        """`threads` and `shared` are for a kernel that takes smaller blocks than it was compiled for."""
        _make_current(function.device)
        self._config = _Config(
            grid=(*grid, 1),
            block=(threads or function.threads, 1, 1),
            shared_bytes=shared or function.shared,
            attributes=ctypes.addressof(_PDL),
            attribute_count=function.pdl,
        )
        self._parameters = (ctypes.c_void_p * 1)()
        self._launch = partial(
            library().cuLaunchKernelEx, ctypes.byref(self._config), function.handle, self._parameters, None
        )

    def __call__(self, stream: int) -> None:
        self._config.stream = stream
        if status := self._launch():
            _check(status)

    def with_arguments(self, arguments: ctypes.Structure) -> Launch:
        self._arguments, self._parameters[0] = arguments, ctypes.addressof(arguments)
        return self


@lru_cache(maxsize=4096)  # torch's allocator hands out the same addresses again and again
def tensor_map(
    address: int, rows: int, row_bytes: int, box_rows: int, box_bytes: int = 128
) -> ctypes.Array[ctypes.c_uint64]:
    """A TMA descriptor for a contiguous matrix of bytes, read in boxes. Those 128 bytes wide are swizzled."""
    u64, u32, result = ctypes.c_uint64, ctypes.c_uint32, _aligned(128)
    sizes, strides, box, steps = (
        (u64 * 2)(row_bytes, rows),
        (u64 * 1)(row_bytes),
        (u32 * 2)(box_bytes, box_rows),
        (u32 * 2)(1, 1),
    )
    uint8, no_interleave, swizzle, promote_256, zero_fill = 0, 0, 3 if box_bytes == 128 else 0, 3, 0
    _check(
        library().cuTensorMapEncodeTiled(
            result, uint8, 2, ctypes.c_void_p(address), sizes, strides, box, steps,
            no_interleave, swizzle, promote_256, zero_fill,
        )
    )  # fmt: skip
    return MapWords.from_buffer_copy(result)
