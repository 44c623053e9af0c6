"""The reference backend: plain torch on any device. Every other backend is checked against it."""

from torch import Tensor
from torch.nn import functional

from ..types import DispatchKey, LinearKernel
from ..unfused import around
from .linear import decode, gemm, linear, quantize_activations
from .search import fit_groups

__all__ = ["decode", "fit_groups", "gemm", "head_norm", "linear_kernels", "quantize_activations", "version"]


def version(kind: DispatchKey) -> str:
    return ""


def linear_kernels(kind: DispatchKey) -> dict[str, LinearKernel]:
    return {"eager": around(linear)}


def head_norm(x: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)
