"""The linear layer as launches.

Host time matters as much as the kernels, so all that a shape decides is worked out once, in a `_Plan`.
A call then takes addresses, as plain integers, and one block of scratch from torch's allocator.
"""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from .. import unfused
from ..types import Fusion, Packed, row_stride, slab_rows, spans
from . import programs, tiles
from .driver import tensor_map

_ACTIVATIONS = {None: 0, "gelu_tanh": 1, "swiglu": 2, "rms_norm": 3}
_PLAIN = Fusion()


def _weight_sizes(n: int, k: int, group_size: int) -> tuple[int, ...]:
    """The struct Weight after its two addresses."""
    return n, k, k // group_size, -(-(1 << 35) // group_size)


class _Plan:
    def __init__(
        self, gemm: str, shape: tuple[int, ...], dtype: torch.dtype, device: int, stored: tuple[int, ...],
        scale_dtype: torch.dtype, group_size: int, rotation: int,
    ) -> None:  # fmt: skip
        m, n, k = torch.Size(shape[:-1]).numel(), stored[0], stored[1] // 3 * 4
        if gemm == "fused-wgmma" and (k // group_size % 16 or group_size.bit_count() > 1):
            gemm = "wgmma"  # TMA cannot read such rows of scales
        self.gemm, self.device, self.sizes, self.out_shape = gemm, device, (m, n, k), (*shape[:-1], n)
        self.prepare = programs.load("prepare", device, dtype)[""]
        self.group_shift = group_size.bit_length() - 5
        # The fused kernels decode in registers. The others decode to scratch, a slab at a time.
        self.decodes = not gemm.startswith("fused")
        step = slab_rows(n, k) if self.decodes else n
        self.decoded_at = m * (k + 4) + 1023 & -1024
        self.scratch_bytes = self.decoded_at + self.decodes * step * k
        self.slabs = []
        for span in spans(n, step):
            first, rows = span.start, span.stop - span.start
            new_rows = 0 if first else m
            blocks, row_blocks, team = tiles.prepare(new_rows, self.decodes * rows, k)
            roles = (row_blocks, tiles.row_share(blocks, row_blocks), team)
            settings = (new_rows, *roles, rotation, scale_dtype == torch.float32, gemm == "fused-wgmma")
            skips = (first * stored[1], first * k // group_size * scale_dtype.itemsize, first * dtype.itemsize)
            build, grid, box = tiles.GRIDS[gemm](m, rows, device)
            function = programs.load(gemm, device, dtype)[build]
            self.slabs.append((first, _weight_sizes(rows, k, group_size), skips, blocks, settings, function, grid, box))

    def launch(
        self, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion, activated: Tensor | None = None
    ) -> Tensor:
        """`activated` is filled with the input after a gate. A branch needs one then."""
        act, norm, eps, residual, gate, down, up, lead = fusion[:8]
        (m, n, k), gemm = self.sizes, self.gemm
        layout = (x.shape[-1], 0) if lead is None else (row_stride(x), lead.shape[-1])
        # Ahead of both launches where it can be, so that they overlap.
        low = torch.nn.functional.linear(x, down) if down is not None and activated is None else None
        out = x.new_empty(self.out_shape)
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        values = torch._C._cuda_cudaCachingAllocator_raw_alloc(self.scratch_bytes, stream)
        scales, decoded = values + m * k, values + self.decoded_at
        try:
            for first, sizes, (codes_skip, scales_skip, skip), blocks, settings, function, grid, box in self.slabs:
                codes, groups = weight.codes.data_ptr() + codes_skip, weight.group_scales.data_ptr() + scales_skip
                self.prepare(
                    stream, blocks, 1, codes, groups, *sizes, decoded, x.data_ptr(),
                    0 if norm is None else norm.data_ptr(), values, scales, 0 if lead is None else lead.data_ptr(),
                    0 if activated is None else activated.data_ptr(), *settings, _ACTIVATIONS[act], eps, *layout,
                )  # fmt: skip
                if low is None and down is not None and activated is not None:
                    low = torch.nn.functional.linear(activated, down)
                branch = (0, 0, 0) if low is None or up is None else (low.data_ptr(), up.data_ptr(), up.shape[1])
                rows = sizes[0]
                output = (
                    out.data_ptr() + skip,
                    0 if residual is None else residual.data_ptr() + skip,
                    0 if gate is None else gate.data_ptr() + skip,
                    0 if bias is None else bias.data_ptr() + skip,
                    scales, weight.row_scales.data_ptr() + 4 * first, m, rows, n, k,
                )  # fmt: skip
                if gemm == "wgmma":
                    low_a = a = tensor_map(values, m, k, 128)
                    low_b = b = tensor_map(decoded, rows, k, box)
                    if depth := 2 * branch[2]:
                        low_a = tensor_map(branch[0], m, depth, 128)
                        low_b = tensor_map(branch[1] + first * depth, rows, depth, box)
                    function(stream, *grid, a, b, low_a, low_b, *output, -(-depth // 128))
                elif gemm == "fused-wgmma":
                    function(
                        stream, *grid, tensor_map(values, m, k, box), tensor_map(codes, n, k // 4 * 3, 128),
                        tensor_map(codes, n, k // 4 * 3, 128, 64), tensor_map(groups, n, sizes[2], 128, 16),
                        *output, self.group_shift,
                    )  # fmt: skip
                elif gemm == "fused":
                    function(stream, *grid, *output, codes, groups, *sizes, values, *branch)
                else:
                    function(stream, *grid, *output, values, decoded)
        finally:
            torch._C._cuda_cudaCachingAllocator_raw_delete(values)  # reused only by later work on this stream
        return out


_plan = lru_cache(maxsize=4096)(_Plan)
_gemv_grid = lru_cache(maxsize=4096)(tiles.gemv)


def _gemv(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    codes, group_scales, row_scales, group_size, rotation = weight[:5]
    (n, k), device = weight.shape, x.get_device()
    out, (blocks, rows) = x.new_empty((*x.shape[:-1], n)), _gemv_grid(n, device)
    programs.load("gemv", device, x.dtype)[""](
        torch._C._cuda_getCurrentRawStream(device), blocks, 1,
        out.data_ptr(), 0, 0, 0 if bias is None else bias.data_ptr(), 0, row_scales.data_ptr(), 1, n, n, k,
        codes.data_ptr(), group_scales.data_ptr(), *_weight_sizes(n, k, group_size), x.data_ptr(), rotation, rows,
    )  # fmt: skip
    return out


def linear(gemm: str, x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
    """`gemm` names a set of `programs.SETS`."""
    if gemm == "gemv":
        if fusion is None and x.numel() == x.shape[-1] <= programs.GEMV["MOST_COLUMNS"]:
            return _gemv(x, weight, bias)
        gemm = "fused"
    codes, group_scales, _, group_size, rotation = weight[:5]
    fusion, whole = fusion or _PLAIN, True
    activated = None  # a branch reads the activated input too
    if fusion.act == "rms_norm" and (fusion.up is not None or fusion.act_weight is None):
        x, fusion = unfused.activate(x, fusion), fusion._replace(act=None)
    if fusion.up is not None:
        if fusion.act:
            activated = x.new_empty((*x.shape[:-1], weight.shape[1]))
        if gemm == "fused-wgmma":
            gemm = "wgmma"  # decoding to scratch costs less than a branch of its own
        whole = not fusion.up.shape[1] % 8 and (gemm == "fused" or (gemm == "wgmma" and x.dtype != torch.float32))
    plan = _plan(gemm, x.shape, x.dtype, x.get_device(), codes.shape, group_scales.dtype, group_size, rotation)
    if whole:
        return plan.launch(x, weight, bias, fusion, activated)
    out = plan.launch(x, weight, bias, Fusion(fusion.act, lead=fusion.lead), activated)
    return unfused.finish(out, x if activated is None else activated, fusion)


def quantize_activations(x: Tensor, rotation: int) -> tuple[Tensor, Tensor]:
    (m, k), device = x.shape, x.get_device()
    values, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(m, dtype=torch.float32)
    blocks, row_blocks, team = tiles.prepare(m, 0, k)
    roles = (row_blocks, tiles.row_share(blocks, row_blocks), team)
    programs.load("prepare", device, x.dtype)[""](
        torch._C._cuda_getCurrentRawStream(device), blocks, 1, 0, 0, *_weight_sizes(0, k, 16), 0, x.data_ptr(), 0,
        values.data_ptr(), scales.data_ptr(), 0, 0, m, *roles, rotation, False, False, 0, 0.0, k, 0,
    )  # fmt: skip
    return values, scales


def decode(weight: Packed) -> Tensor:
    decoded, device = weight.codes.new_empty(weight.shape), weight.codes.get_device()
    programs.load("prepare", device, torch.float32)[""](
        torch._C._cuda_getCurrentRawStream(device), tiles.prepare(0, *weight.shape)[0], 1, weight.codes.data_ptr(),
        weight.group_scales.data_ptr(), *_weight_sizes(*weight.shape, weight.group_size), decoded.data_ptr(),
        *[0] * 10, weight.rotation, weight.group_scales.dtype == torch.float32, False, 0, 0.0, 0, 0,
    )  # fmt: skip
    return decoded
