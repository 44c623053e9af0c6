"""comfy-kitchen's own CUDA or HIP kernels as a backend, for cards where they are the fastest."""

from __future__ import annotations

import importlib
import importlib.metadata

import torch
from comfy_kitchen.registry import registry
from comfy_kitchen.tensor import AsymW4A8Int8Layout
from torch import Tensor

from .types import DispatchKey, LinearKernel, Packed, UnavailableError
from .unfused import around

_NATIVE = "hip" if torch.version.hip else "cuda"


def version(kind: DispatchKey) -> str:
    installed = importlib.metadata.version("comfy-kitchen")
    if kind.device.type != "cuda":
        raise UnavailableError("it needs an NVIDIA or AMD GPU")
    if not hasattr(AsymW4A8Int8Layout, "bits"):
        raise UnavailableError(f"comfy-kitchen {installed} has no 6-bit kernels")
    if not registry.is_available(_NATIVE):
        raise UnavailableError(f"comfy-kitchen's {_NATIVE} backend is off (ComfyUI turns it off below CUDA 13)")
    if kind.rotation != 256:
        raise UnavailableError("comfy-kitchen has kernels for rotation 256 only")
    return installed


def linear_kernels(kind: DispatchKey) -> dict[str, LinearKernel]:
    native = importlib.import_module(f"comfy_kitchen.backends.{_NATIVE}").w4a8_int8_linear

    def linear(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        scales = weight.group_scales if kind.float_scales else weight.group_scales.view(torch.float8_e4m3fn)
        return native(
            x, weight.codes, scales, weight.row_scales, bias=bias, group_size=weight.group_size, out_dtype=x.dtype
        )

    return {"kitchen": around(linear)}
