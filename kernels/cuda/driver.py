"""Load and launch kernels through the CUDA driver, with ctypes.

cuda-bindings and CuPy each come in one build per CUDA version, which a requirements file cannot
match to the user's torch. The driver is on every machine with the card, and a launch is one call.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from functools import cache, lru_cache

import torch

_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_BYTES = 8
_CONFIG = "=7I4xQQI12x"  # CUlaunchConfig, padded to 64 bytes
# One CUlaunchAttribute: programmatic stream serialization, which lets a kernel start before the last one ends.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
_EARLY_START_ADDRESS = ctypes.addressof(_EARLY_START)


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


class _Thread(threading.local):
    """A buffer for the launch configuration and then the argument, a pointer to the latter, and the bound device."""

    def __init__(self) -> None:
        buffer = _aligned(1024)
        self.state = buffer, (ctypes.c_void_p * 1)(ctypes.addressof(buffer) + 64), -1


_thread = _Thread()


def _bind(device: int) -> None:
    """Torch makes its context current only at a thread's first real CUDA call, which may not have come yet."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(library().cuDeviceGet(ctypes.byref(handle), device))
    _check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    _check(library().cuCtxSetCurrent(context))
    _thread.state = *_thread.state[:2], device


class Function:
    """A kernel on one device, which must be torch's current one. Its argument is one struct."""

    def __init__(
        self, code: bytes, name: str, device: int, fields: str, threads: int, shared: int, early: bool
    ) -> None:
        _bind(device)
        module, self._handle = ctypes.c_void_p(), ctypes.c_void_p()
        _check(library().cuModuleLoadData(ctypes.byref(module), code))
        _check(library().cuModuleGetFunction(ctypes.byref(self._handle), module, name.encode()))
        _check(library().cuFuncSetAttribute(self._handle, _MAX_DYNAMIC_SHARED_BYTES, shared))
        self._device, self._threads, self._shared, self._early = device, threads, shared, early
        self._pack, self._launch = struct.Struct(_CONFIG + fields).pack_into, library().cuLaunchKernelEx

    def __call__(self, stream: int, grid_x: int, grid_y: int, *fields: float | bytes) -> None:
        buffer, parameters, device = _thread.state
        if device != self._device:
            _bind(self._device)
        self._pack(
            buffer, 0, grid_x, grid_y, 1, self._threads, 1, 1, self._shared, stream, _EARLY_START_ADDRESS, self._early,
            *fields,
        )  # fmt: skip
        if status := self._launch(buffer, self._handle, parameters, None):
            _check(status)


@lru_cache(maxsize=4096)  # torch's allocator hands out the same addresses again and again
def tensor_map(address: int, rows: int, row_bytes: int, box_rows: int, box_bytes: int = 128) -> bytes:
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
    return result.raw
