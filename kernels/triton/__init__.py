"""The Triton backend. Importing it imports Triton, so only the dispatch table does."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from ..backend import Backend, Kernel
from ..devices import is_zluda
from ..types import GATES, ROTATIONS, DispatchKey, Fusion, Layer, UnavailableError, slab_rows, spans
from .gemm import GEMMS, Gemm
from .prepare import decode, prepare
from .search import fit_groups

# These AMD chips have matrix cores. On the others an INT8 dot hangs the GPU.
_AMD_MATRIX_CORES = ("gfx11", "gfx12", "gfx908", "gfx90a", "gfx94", "gfx95")


def _version(key: DispatchKey) -> str:
    if key.rotation not in ROTATIONS:
        raise UnavailableError(f"it has no kernel for rotation {key.rotation}")
    if key.device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            raise UnavailableError("it needs an NVIDIA or AMD GPU")
    elif is_zluda(key.device):
        raise UnavailableError("ZLUDA hides whether this AMD chip has matrix cores")
    elif torch.version.hip:
        chip = torch.cuda.get_device_properties(key.device).gcnArchName
        if not chip.startswith(_AMD_MATRIX_CORES):
            raise UnavailableError(f"{chip} has no matrix cores")
    elif torch.cuda.get_device_capability(key.device) < (8, 0):
        raise UnavailableError("Triton needs an RTX 30 (sm_80) or later")
    return triton.__version__


def _linear(gemm: Gemm, x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
    rows, k = x.reshape(-1, x.shape[-1]).contiguous(), layers[0].spec.weight.k
    m, width = len(rows), sum(layer.spec.weight.n for layer in layers)
    out, values, scales = (
        x.new_empty(m, width),
        x.new_empty(m, k, dtype=torch.int8),
        x.new_empty(m, dtype=torch.float32),
    )
    column = 0
    for weight, bias, *_ in layers:
        n = len(weight.codes)
        for span in spans(n, n if weight.bits == 8 else slab_rows(n, k)):
            count = span.stop - span.start
            slab = weight if count == n else weight.rows(span)
            decoded = slab.codes if weight.bits == 8 else values.new_empty(count, k)
            if not column or weight.bits != 8:  # the first launch quantizes the activations for all
                prepare(rows[:0] if column else rows, values, scales, slab, decoded, fusion.act)
            target = out if count == width else out[:, column : column + count]
            gemm(values, scales, decoded, slab.row_scales, bias if bias is None or count == n else bias[span], target)
            column += count
            del decoded  # so that the next slab takes its place
    return out.view(*x.shape[:-1], -1)


def _kernel(gemm: Gemm) -> Kernel:
    return Kernel(lambda call: partial(_linear, gemm), frozenset(GATES))


def _linear_kernels(key: DispatchKey) -> dict[str, Kernel]:
    nvidia = key.device.type == "cuda" and not torch.version.hip
    hopper = nvidia and torch.cuda.get_device_capability(key.device)[0] == 9
    return {f"triton/{name}": _kernel(gemm) for name, gemm in GEMMS.items() if hopper or name != "tma"}


BACKEND = Backend(_version, _linear_kernels, {"decode": decode, "fit_groups": fit_groups})
