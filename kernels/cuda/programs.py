"""Every build of the .cu files: its constants, its launch shape and the layout of its argument."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import torch

from ..eager.search import TRIALS
from . import driver, nvrtc

DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # by their value of DTYPE
# Measured on an H200: for both, more resident warps beat more loads in flight in each.
PREPARE = {"WARPS": 8, "HELD": 2, "UNITS": 3, "RESIDENT": 5}
GEMV = {"WARPS": 32, "DEPTH": 2, "RESIDENT": 1, "MOST_ROWS": 256, "MOST_COLUMNS": 16384}
_WEIGHT, _OUTPUT = "2Q3iI", "6Q4i"  # the structs of decode.cuh and output.cuh


class Program(NamedTuple):
    source: str  # the name of the file and of its kernel
    constants: dict[str, int]
    fields: str  # its Arguments, as a `struct` format
    threads: int
    shared: int = 0  # bytes of dynamic shared memory
    follows_prepare: bool = True  # so it may start early

    def options(self, arch: int, dtype: torch.dtype) -> list[str]:
        constants = self.constants | {"DTYPE": DTYPES.index(dtype)}
        target = "sm_90a" if arch == 90 else f"sm_{arch}"
        return [f"--gpu-architecture={target}", *(f"-D{name}={value}" for name, value in constants.items())]


def _fused(token_tiles: int, row_tiles: int, resident: int) -> Program:
    warps = 8
    constants = {"TOKEN_TILES": token_tiles, "ROW_TILES": row_tiles, "WARPS": warps, "RESIDENT": resident}
    return Program("fused", constants, _OUTPUT + _WEIGHT + "3Qi", 32 * warps)


def _mma(tile_n: int, stages: int) -> Program:
    constants = {"TILE_N": tile_n, "STAGES": stages}
    return Program("gemm_mma", constants, _OUTPUT + "2Q", tile_n, stages * (128 + tile_n) * 64)


def _wgmma(tile_n: int, cluster: int) -> Program:
    stage = (128 + tile_n) * 128
    stages = min((221 << 10) // stage, 8)  # of 227 KiB, with the scales and the alignment beside them
    constants = {"TILE_N": tile_n, "CLUSTER": cluster, "STAGES": stages}
    return Program("gemm_wgmma", constants, "128s" * 4 + _OUTPUT + "i", 384, stages * stage + 1024)


def _fused_wgmma(tokens: int) -> Program:
    stages, weight_stage = 4, 128 * (128 + 64 + 16)
    weight_stages = min(((224 << 10) - stages * tokens * 128) // weight_stage, 6)
    constants = {"TILE_N": tokens, "CLUSTER": 2, "STAGES": stages, "WEIGHT_STAGES": weight_stages}
    shared = stages * tokens * 128 + weight_stages * weight_stage + 1024
    return Program("fused_wgmma", constants, "128s" * 4 + _OUTPUT + "i", 384, shared)


# The builds of a set are compiled together, so that a new shape never compiles anything.
SETS: dict[str, dict[Any, Program]] = {
    "prepare": {"": Program("prepare", PREPARE, _WEIGHT + "7Q2iI5if2i", 32 * PREPARE["WARPS"], follows_prepare=False)},
    "search": {"": Program("search", {"TRIALS": TRIALS}, "6Q3i", 64, follows_prepare=False)},
    "head_norm": {"": Program("head_norm", {}, "6Q3Iif", 256, follows_prepare=False)},
    "gemv": {"": Program("gemv", GEMV, _OUTPUT + _WEIGHT + "Q2i", 32 * GEMV["WARPS"], follows_prepare=False)},
    # These two go by the tokens in a block.
    "fused": {8: _fused(1, 1, 4), 32: _fused(4, 1, 2), 80: _fused(10, 2, 1)},
    "fused-wgmma": {tokens: _fused_wgmma(tokens) for tokens in (32, 96, 128)},
    "mma": {128: _mma(128, 3)},  # two blocks fit the 100 KiB of an RTX 30, and one the 64 KiB of an RTX 20
    "mma-wide": {256: _mma(256, 4)},
    "wgmma": {
        **{(width, 2): _wgmma(width, 2) for width in (256, 224, 192, 160, 128, 96)},
        **{(width, 1): _wgmma(width, 1) for width in (96, 32)},
    },
}


def architecture(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def sets_for(arch: int) -> list[str]:
    absent = {"wgmma": arch != 90, "fused-wgmma": arch != 90, "mma-wide": arch < 80}
    return [name for name in SETS if not absent.get(name)]


@cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "w6a8-nvrtc")


@cache
def compile_ahead(name: str, arch: int, dtype: torch.dtype) -> dict[object, Future[bytes]]:
    """Start on the builds of a set. NVRTC runs outside the GIL, so other work goes on meanwhile."""
    return {key: _compilers().submit(nvrtc.cubin, p.source, p.options(arch, dtype)) for key, p in SETS[name].items()}


@cache
def load(name: str, device: int, dtype: torch.dtype) -> dict[object, driver.Function]:
    arch = architecture(device)
    codes = compile_ahead(name, arch, dtype)
    return {
        key: driver.Function(
            codes[key].result(), p.source, device, p.fields, p.threads, p.shared, p.follows_prepare and arch >= 90
        )
        for key, p in SETS[name].items()
    }
