"""The CUDA backend. It is compiled at first use and needs no toolkit, no C compiler and no Triton."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..operands import Fit, Kind, LinearKernel, UnavailableError
from . import nvrtc, programs
from .linear import decode, linear, quantize_activations

__all__ = ["decode", "fit_groups", "linear_kernels", "quantize_activations", "version"]


def version(kind: Kind) -> str:
    if kind.device.type != "cuda" or torch.version.hip:
        raise UnavailableError("it needs an NVIDIA GPU")
    if programs.architecture(kind.device.index) < 75:
        raise UnavailableError("it needs the INT8 tensor cores of an RTX 20 (sm_75) or later")
    if kind.rotation not in (64, 256):
        raise UnavailableError(f"it has no kernel for rotation {kind.rotation}")
    return f"NVRTC {nvrtc.version()}"


def linear_kernels(kind: Kind) -> dict[str, LinearKernel]:
    built = programs.sets_for(programs.architecture(kind.device.index))
    gemms = ["wgmma", "mma", "mma-wide"] + ([] if kind.float_scales else ["fused", "fused-wgmma"])
    return {f"cuda/{gemm}": partial(linear, gemm) for gemm in gemms if gemm in built}


def fit_groups(rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool, dither: Tensor | None) -> Fit:
    fit = Fit.empty(rotated, len(row_scales), group_size, emit)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (rotated, row_scales, dither, *fit))
    search = programs.load("search", rotated.get_device(), torch.float32)[""]
    search(len(rotated), len(row_scales), *addresses, *rotated.shape, group_size)
    return fit
