"""The Triton backend. Importing it imports Triton, so only the dispatch table does."""

from __future__ import annotations

import os
from functools import partial

import torch
import triton
from torch import Tensor

from ..types import DispatchKey, LinearKernel, Packed, UnavailableError, slab_rows, spans
from ..unfused import around
from .gemm import GEMMS, Gemm
from .prepare import decode, prepare, quantize_activations
from .search import fit_groups

__all__ = ["decode", "fit_groups", "linear_kernels", "quantize_activations", "version"]

# These AMD chips have matrix cores. On the others an INT8 dot hangs the GPU.
_AMD_MATRIX_CORES = ("gfx11", "gfx12", "gfx908", "gfx90a", "gfx94", "gfx95")


def version(kind: DispatchKey) -> str:
    if kind.rotation not in (64, 256):
        raise UnavailableError(f"it has no kernel for rotation {kind.rotation}")
    if kind.device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise UnavailableError("it needs an NVIDIA or AMD GPU")
    elif torch.version.hip:
        chip = torch.cuda.get_device_properties(kind.device).gcnArchName
        if not chip.startswith(_AMD_MATRIX_CORES):
            raise UnavailableError(f"{chip} has no matrix cores")
    elif torch.cuda.get_device_capability(kind.device) < (8, 0):
        raise UnavailableError("Triton needs an RTX 30 (sm_80) or later")
    return triton.__version__


def _linear(gemm: Gemm, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    m, (n, k) = x.shape[0], weight.shape
    out = x.new_empty(m, n)
    values = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(m, dtype=torch.float32)
    step = slab_rows(n, k)
    decoded = values.new_empty(step, k)
    if step == n:
        prepare(x, values, scales, weight, decoded)
        gemm(values, scales, decoded, weight.row_scales, bias, out)
        return out
    for span in spans(n, step):
        slab = weight.rows(span)
        rows = decoded[: len(slab.codes)]
        prepare(x[:0] if span.start else x, values, scales, slab, rows)
        gemm(values, scales, rows, slab.row_scales, None if bias is None else bias[span], out[:, span])
    return out


def linear_kernels(kind: DispatchKey) -> dict[str, LinearKernel]:
    hopper = (
        kind.device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(kind.device)[0] == 9
    )
    return {f"triton/{name}": around(partial(_linear, gemm)) for name, gemm in GEMMS.items() if hopper or name != "tma"}
