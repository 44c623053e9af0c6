"""The CUDA backend. It is compiled at first use and needs no toolkit, no C compiler and no Triton."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..types import DispatchKey, Fit, LinearKernel, UnavailableError, ceil_div
from . import nvrtc, programs
from .linear import decode, linear, quantize_activations

__all__ = ["decode", "fit_groups", "head_norm", "linear_kernels", "quantize_activations", "version"]


def version(kind: DispatchKey) -> str:
    if kind.device.type != "cuda" or torch.version.hip:
        raise UnavailableError("it needs an NVIDIA GPU")
    if programs.architecture(kind.device.index) < 75:
        raise UnavailableError("it needs the INT8 tensor cores of an RTX 20 (sm_75) or later")
    if kind.rotation not in (64, 256):
        raise UnavailableError(f"it has no kernel for rotation {kind.rotation}")
    return f"NVRTC {nvrtc.version()}"


def linear_kernels(kind: DispatchKey) -> dict[str, LinearKernel]:
    arch = programs.architecture(kind.device.index)
    offered = {
        "wgmma": True,
        "mma": True,
        "mma-wide": True,
        "fused": not kind.float_scales,
        "gemv": not kind.float_scales,
        "fused-wgmma": not kind.float_scales and kind.rotation == 256,
    }
    gemms = [gemm for gemm in offered if offered[gemm] and gemm in programs.sets_for(arch)]
    for name in ("prepare", *gemms):
        programs.compile_ahead(name, arch, kind.dtype)
    return {f"cuda/{gemm}": partial(linear, gemm) for gemm in gemms}


def fit_groups(rotated: Tensor, row_scales: Tensor, group_size: int, emit: bool, dither: Tensor | None) -> Fit:
    fit = Fit.empty(rotated, len(row_scales), group_size, emit)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (rotated, row_scales, dither, *fit))
    device = rotated.get_device()
    search = programs.load("search", device, torch.float32)[""]
    search(
        torch._C._cuda_getCurrentRawStream(device),
        len(rotated),
        len(row_scales),
        *addresses,
        *rotated.shape,
        group_size,
    )
    return fit


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out, device, lanes = x.new_empty(x.shape), x.get_device(), x.shape[3] // 8
    programs.load("head_norm", device, x.dtype)[""](
        torch._C._cuda_getCurrentRawStream(device), ceil_div(x.numel(), 8 * 256), 1,
        out.data_ptr(), x.data_ptr(), weight.data_ptr(), *x.stride()[:3], *x.shape[:3], lanes.bit_length() - 1, eps,
    )  # fmt: skip
    return out
