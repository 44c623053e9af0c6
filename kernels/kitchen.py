"""comfy-kitchen's own CUDA or HIP kernels as a backend, for cards where they are the fastest."""

from __future__ import annotations

import importlib
import importlib.metadata
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from comfy_kitchen.backends.eager import w4a8_int8
from comfy_kitchen.registry import registry
from comfy_kitchen.tensor import AsymW4A8Int8Layout
from torch import Tensor

from .backend import Backend, Kernel
from .devices import is_zluda
from .types import GATES, DispatchKey, Fusion, Layer, UnavailableError


def _native_name() -> str:
    return "hip" if torch.version.hip else "cuda"


def _native() -> Any:
    return importlib.import_module(f"comfy_kitchen.backends.{_native_name()}")


def _has_odd_widths() -> bool:
    return 5 in getattr(w4a8_int8, "_SUPPORTED_BITS", ())


def _version(key: DispatchKey) -> str:
    installed = importlib.metadata.version("comfy-kitchen")
    if key.device.type != "cuda":
        raise UnavailableError("it needs an NVIDIA or AMD GPU")
    if is_zluda(key.device):
        raise UnavailableError("comfy-kitchen's kernels do not run through ZLUDA")
    if key.bits == 6 and not hasattr(AsymW4A8Int8Layout, "bits"):
        raise UnavailableError(f"comfy-kitchen {installed} has no 6-bit kernels")
    if key.bits in (3, 5) and not _has_odd_widths():
        raise UnavailableError(f"comfy-kitchen {installed} has no {key.bits}-bit kernels")
    if not registry.is_available(_native_name()):
        raise UnavailableError(f"comfy-kitchen's {_native_name()} backend is off (ComfyUI turns it off below CUDA 13)")
    if torch.version.hip and not _native().has_wmma():  # its GEMMs trap there, which no check survives
        raise UnavailableError("this card has no matrix cores")
    if key.rotation != 256:
        raise UnavailableError("comfy-kitchen has kernels for rotation 256 only")
    return installed


def _layer(native: Any, x: Tensor, layer: Layer, act: str | None) -> Tensor:
    weight, shared = layer.weight, {"bias": layer.bias, "out_dtype": x.dtype, **({"input_act": act} if act else {})}
    if weight.bits == 8:
        return native.int8_linear(x, weight.codes, weight.row_scales[:, None], convrot=True, **shared)
    scales = weight.group_scales if layer.spec.weight.float_scales else weight.group_scales.view(torch.float8_e4m3fn)
    return native.w4a8_int8_linear(
        x, weight.codes, scales, weight.row_scales, codebook=weight.codebook, group_size=weight.group_size, **shared
    )


def _linear(native: Any, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    parts = [_layer(native, rows, layer, fusion.act) for layer in layers]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)).view(*x.shape[:-1], -1)


def _linear_kernels(key: DispatchKey) -> dict[str, Kernel]:
    native = _native()
    function = native.int8_linear if key.bits == 8 else native.w4a8_int8_linear
    fuses = GATES if "input_act" in inspect.signature(function).parameters else ()
    return {"kitchen": Kernel(lambda call: partial(_linear, native), frozenset(fuses))}


BACKEND = Backend(_version, _linear_kernels, {})
