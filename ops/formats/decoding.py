"""What every decoder shares: checked access to a layer's tensors, and decoding some rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.types import spans
from ..errors import REDOWNLOAD, USE_ORIGINAL, W6A8Error
from .entry import CPU, Entry, Spec
from .marker import MARKER

if TYPE_CHECKING:
    from .base import Format

BYTES = (torch.int8, torch.uint8)
DENSE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (*DENSE, *FP8, torch.float8_e8m0fnu)
DECODED = torch.bfloat16  # ComfyUI runs it in any layer, and its rounding is a tenth of that of 6 bits
_PIECE = 1 << 20  # weights that are decoded at a time
_GPU_PIECES = 8  # so many at once, as there the launches count and no cache does

Tensors = dict[str, Tensor]


def piece_on(device: torch.device) -> int:
    return _PIECE if device == CPU else _PIECE * _GPU_PIECES


def row_spans(rows: int, columns: int, device: torch.device) -> Iterable[slice]:
    return spans(
        rows, max(piece_on(device) // max(columns, 1) // 128, 1) * 128
    )  # swizzled scales come in tiles of 128 rows


class Grid(NamedTuple):
    """How many rows and columns of a weight share one scale."""

    rows: int
    columns: int

    def spread(self, scales: Tensor, span: slice, n: int, k: int) -> Tensor:
        """The scales of some rows of an [n, k] weight, ready to multiply them."""
        first = span.start // self.rows
        scales = scales.reshape(-(-n // self.rows), -1)[first : -(-span.stop // self.rows)].float()
        scales = scales[torch.arange(span.start, span.stop, device=scales.device) // self.rows - first]
        return scales if scales.shape[1] == 1 else scales.repeat_interleave(self.columns, dim=1)[:, :k]


class Decoded(NamedTuple):
    origin: str
    bits: float  # a weight, without its scales
    shape: tuple[int, int]  # of one expert, in a bank
    rows: Callable[[Tensors, slice], Tensor]  # some rows of the weight, from the tensors that were taken
    was: Format | None = None
    on_any_device: bool = False  # otherwise `rows` runs on the CPU


@dataclass
class LayerTensors:
    name: str
    parts: dict[str, Entry]  # its tensors, by the last part of their names
    bank: tuple[int, ...] = ()  # the number of experts, where its tensors are stacks
    taken: dict[str, Entry] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # the taken tensors that are one for a whole bank

    def has(self, part: str, *dtypes: torch.dtype) -> bool:
        return part in self.parts and (not dtypes or self.parts[part].spec.dtype in dtypes)

    def mismatch(self, part: str) -> W6A8Error:
        shape, dtype = self.parts[part].spec
        problem = f"its {part}, {dtype} of shape {shape}, does not fit its format"
        if self.has(MARKER):
            return W6A8Error(problem, REDOWNLOAD)
        # Without a marker, the format is only inferred, and the file may be a sound one of another kind.
        return W6A8Error(f"{problem} as this pack knows it", USE_ORIGINAL)

    def take(self, part: str, dtypes: Iterable[torch.dtype], *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """Claim a tensor that has one of these types and shapes. Returns its shape for one expert."""
        if part not in self.parts:
            raise W6A8Error(f"its {part} is missing", REDOWNLOAD)
        spec = self.parts[part].spec
        shape = spec.shape[len(self.bank) :]
        stacked = spec.shape[: len(self.bank)] == self.bank
        if not spec.shape or (part == "weight_codebook" and len(spec.shape) == 1):
            shape, stacked = spec.shape, True
            self.shared.add(part)
        if spec.dtype not in dtypes or not stacked or (shapes and shape not in shapes):
            raise self.mismatch(part)
        self.taken[part] = self.parts[part]
        return shape

    def take_matrix(self, part: str, *dtypes: torch.dtype) -> tuple[int, int]:
        """Claim the tensor that holds the codes: a matrix, or a bank of them."""
        self.bank = self.parts[part].spec.shape[:-2][:1] if part in self.parts else ()
        shape = self.take(part, dtypes)
        if len(shape) != 2 or not self.parts[part].spec.nbytes:
            raise self.mismatch(part)
        return shape[0], shape[1]

    def take_scales(self, part: str, n: int, k: int, grids: Iterable[Grid] = ()) -> Grid:
        """Claim scales that are one in all, one a row, or on one of `grids`."""
        shape = self.take(part, FLOATS)
        if math.prod(shape) == 1:
            return Grid(n, k)
        if shape == (n,):
            return Grid(1, k)
        for grid in (Grid(1, k), *grids):
            if min(grid) > 0 and shape == (-(-n // grid.rows), -(-k // grid.columns)):
                return grid
        raise self.mismatch(part)

    def take_swizzled(self, dtype: torch.dtype, n: int, groups: int) -> None:
        """Claim a `weight_scale` that is laid out in tiles of 128 by 4, as Blackwell's tensor cores read it."""
        self.take("weight_scale", (dtype, torch.uint8), (-(-n // 128) * 128, -(-groups // 4) * 4))

    def entry(self, decoded: Decoded) -> Entry:
        """The dense weight, decoded when it is read."""
        n, k = decoded.shape
        if self.has("pre_quant_scale"):  # the model multiplies its input by this
            self.take("pre_quant_scale", DENSE, (k,), (1, k))

        def load(near: torch.device) -> Tensor:
            device = near if decoded.on_any_device else CPU
            stacks = {part: entry.read(device).to(device) for part, entry in self.taken.items()}
            weight = torch.empty(*self.bank, n, k, dtype=DECODED, device=device)
            for index, matrix in enumerate(weight.view(-1, n, k)):
                tensors = {part: t[index] if self.bank and part not in self.shared else t for part, t in stacks.items()}
                for span in row_spans(n, k, device):
                    rows = decoded.rows(tensors, span)
                    matrix[span] = rows * tensors["pre_quant_scale"] if "pre_quant_scale" in tensors else rows
            return weight

        spec, packed = Spec((*self.bank, n, k), DECODED), sum(entry.spec.nbytes for entry in self.parts.values())
        packed -= self.parts["bias"].spec.nbytes if self.has("bias") else 0
        share = packed / max(spec.nbytes, 1)
        return Entry(spec, load, decoded.origin, decoded.was, packed_share=share)


def scaled(
    layer: LayerTensors, scale: str, origin: str, dtypes: Iterable[torch.dtype], grids: Iterable[Grid] = ()
) -> Decoded:
    """An 8-bit weight times its scales."""
    n, k = layer.take_matrix("weight", *dtypes)
    grid = layer.take_scales(scale, n, k, grids)

    def rows(t: Tensors, span: slice) -> Tensor:
        return t["weight"][span].float() * grid.spread(t[scale], span, n, k)

    return Decoded(origin, 8, (n, k), rows, on_any_device=True)


def swizzled_rows(scales: Tensor, span: slice) -> Tensor:
    return scales[span.start : -(-span.stop // 128) * 128]


def as_fp8(scales: Tensor) -> Tensor:
    """Some converters store them as bytes."""
    return scales.view(torch.float8_e4m3fn) if scales.dtype == torch.uint8 else scales


def by_kitchen(layout: Any, codes: Tensor, k: int, **params: Any) -> Tensor:
    return layout.dequantize(codes, layout.Params(orig_dtype=torch.float32, orig_shape=(len(codes), k), **params))
