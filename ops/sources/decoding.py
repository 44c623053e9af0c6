"""What every decoder shares: checked access to a layer's tensors, and decoding some rows at a time."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.types import spans
from ..errors import USE_ORIGINAL, W6A8Error
from ..formats import MARKER, REDOWNLOAD, Spec
from .base import Entry
from .side_files import Scheme

DENSE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (*DENSE, *FP8, torch.float8_e8m0fnu)
DECODED = torch.bfloat16  # ComfyUI runs it in any layer, and its rounding is a tenth of that of 6 bits
_PIECE = 1 << 20  # weights

Tensors = dict[str, Tensor]


def library(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional library."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise W6A8Error(
            f"{purpose} needs a library that is missing ({error})",
            f"With the Python that runs this, run: python -m pip install {package}",
        ) from None


def row_spans(rows: int, columns: int) -> Iterable[slice]:
    return spans(rows, max(_PIECE // max(columns, 1) // 128, 1) * 128)  # swizzled scales come in tiles of 128 rows


class Grid(NamedTuple):
    """How many rows and columns of a weight share one scale."""

    rows: int
    columns: int

    def spread(self, scales: Tensor, span: slice, n: int, k: int) -> Tensor:
        """The scales of some rows of an [n, k] weight, ready to multiply them."""
        first = span.start // self.rows
        scales = scales.reshape(-(-n // self.rows), -1)[first : -(-span.stop // self.rows)].float()
        scales = scales[torch.arange(span.start, span.stop) // self.rows - first]
        return scales if scales.shape[1] == 1 else scales.repeat_interleave(self.columns, dim=1)[:, :k]


class Decoded(NamedTuple):
    origin: str
    bits: float  # a weight, without its scales
    shape: tuple[int, int]  # of one expert, in a bank
    rows: Callable[[Tensors, slice], Tensor]  # some rows of the weight, from the tensors that were taken
    weight_only: bool = False


@dataclass
class Layer:
    name: str
    parts: dict[str, Entry]  # its tensors, by the last part of their names
    scheme: Scheme | None = None
    bank: tuple[int, ...] = ()  # the number of experts, where its tensors are stacks
    taken: dict[str, Entry] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # the taken tensors that are one for a whole bank

    def has(self, part: str, *dtypes: torch.dtype) -> bool:
        return part in self.parts and (not dtypes or self.parts[part].spec.dtype in dtypes)

    def config(self, method: str) -> dict[str, Any]:
        """The checkpoint's config, which must be one of `method`: the tensors alone leave their meaning open."""
        found = self.scheme.method if self.scheme else ""
        if self.scheme and found == method:
            return self.scheme.config
        if found:
            raise self.unread_method()
        raise W6A8Error(
            f"it is packed, but its {MARKER} marker is missing and no config.json beside it has a quantization_config",
            "Put the model's config.json in the same folder, or convert the BF16 original",
        )

    def unread_method(self) -> W6A8Error:
        assert self.scheme
        problem = f"it is packed by {self.scheme.method!r:.80} in a way that this pack does not read"
        return W6A8Error(problem, USE_ORIGINAL)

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

    def entry(self, decoded: Decoded) -> Entry:
        """The dense weight, decoded when it is read."""
        n, k = decoded.shape
        if self.has("pre_quant_scale"):  # the model multiplies its input by this
            self.take("pre_quant_scale", DENSE, (k,), (1, k))

        def read() -> Tensor:
            stacks = {part: entry.read() for part, entry in self.taken.items()}
            weight = torch.empty(*self.bank, n, k, dtype=DECODED, device="cpu")
            for index, matrix in enumerate(weight.view(-1, n, k)):
                tensors = {part: t[index] if self.bank and part not in self.shared else t for part, t in stacks.items()}
                for span in row_spans(n, k):
                    rows = decoded.rows(tensors, span)
                    matrix[span] = rows * tensors["pre_quant_scale"] if "pre_quant_scale" in tensors else rows
            return weight

        spec, packed = Spec((*self.bank, n, k), DECODED), sum(entry.spec.nbytes for entry in self.parts.values())
        packed -= self.parts["bias"].spec.nbytes if self.has("bias") else 0
        share = packed / max(spec.nbytes, 1)
        return Entry(spec, read, decoded.origin, packed_share=share, weight_only=decoded.weight_only)


def growth_note(count: int, origin: str, bits: float, new_bits: int) -> str:
    """What the user should know about `count` layers that were quantized before."""
    start = f"{count} layers are {origin} already"
    if bits < new_bits:
        change = f"At {new_bits} bits they become larger and slightly worse"
        smaller = ", and the format w4a8 one of about their size" if bits < 5 else ""
        return f"{start}. {change}; the BF16 original gives a better file{smaller}."
    if bits < new_bits + 1:
        return f"{start}. They become no smaller, and slightly worse; the BF16 original gives a better file."
    return f"{start}. Their error adds to that of {new_bits} bits; the BF16 original gives a slightly better file."
