"""How ComfyUI stores a quantized layer: its tensors and its `comfy_quant` marker."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .errors import W6A8Error
from .quantize.quantizer import check_group_size

W6A8 = "w6a8_int8"
W4A8 = "asym_w4a8_int8"
INT8 = "int8_tensorwise"
W4A4 = "convrot_w4a4"
# What the format option takes. AUTO is W6A8, but leaves a finished model as it is.
AUTO = "auto"
TARGETS = {AUTO: W6A8, "int8": INT8, "w6a8": W6A8, "w4a8": W4A8}
MARKER = "comfy_quant"
WEIGHT_ONLY = "full_precision_matrix_mult"  # the key of a marker that forbids rounding the layer's activations
REDOWNLOAD = "Download the file again, or convert it again from the original model"


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def marker_tensor(marker: Mapping[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(marker).encode()), dtype=torch.uint8)


def parse_marker(raw: bytes | str) -> dict[str, Any]:
    try:
        marker = json.loads(raw)
    except (ValueError, RecursionError):
        raise W6A8Error(f"its {MARKER} marker is not JSON", REDOWNLOAD) from None
    if not isinstance(marker, dict) or not isinstance(marker.get("format"), str):
        raise W6A8Error(f"its {MARKER} marker names no format", REDOWNLOAD)
    return marker


@dataclass(frozen=True)
class Format:
    name: str
    group_size: int = 0  # 0 where there is one scale a row
    rotation: int = 0  # 0 where the weight is not rotated
    weight_only: bool = False  # its marker has `WEIGHT_ONLY`

    @classmethod
    def from_marker(cls, marker: Mapping[str, Any]) -> Format:
        nested = marker.get("params")
        fields = {**(nested if isinstance(nested, dict) else {}), **marker}
        grouped = fields["format"] in (W6A8, W4A8)
        try:
            group_size = int(fields.get("group_size", 16)) if grouped else 0
            rotation = int(fields.get("convrot_groupsize", 256)) if grouped or fields.get("convrot") else 0
        except (TypeError, ValueError, OverflowError):
            raise W6A8Error(f"its {MARKER} marker has a size that is no number", REDOWNLOAD) from None
        return cls(fields["format"], group_size, rotation, bool(marker.get(WEIGHT_ONLY)))

    @classmethod
    def dense(cls, dtype: torch.dtype) -> Format:
        return cls(str(dtype).removeprefix("torch."))

    def marker(self, experts: int = 0) -> dict[str, Any]:
        marker: dict[str, Any] = {"format": self.name}
        if self.group_size:
            marker["group_size"] = self.group_size
        if self.rotation:
            marker |= {"convrot": True, "convrot_groupsize": self.rotation}
        if self.weight_only:
            marker[WEIGHT_ONLY] = True
        if experts:
            marker["num_experts"] = experts
        return marker

    def specs(self, *shape: int) -> dict[str, Spec]:
        """The tensors that the pack writes for an [n, k] weight or an [experts, n, k] bank, by their last names."""
        *rows, k = shape
        if self.name in (W6A8, W4A8):
            tensors = {
                "weight": Spec((*rows, k // 4 * 3 if self.name == W6A8 else k // 2), torch.int8),
                "weight_s_rel": Spec((*rows, k // self.group_size), torch.float8_e4m3fn),
                "weight_s_channel": Spec((*rows,), torch.float32),
            }
            if self.name == W4A8:
                tensors["weight_codebook"] = Spec((16,), torch.float32)
        elif self.name == INT8:
            tensors = {"weight": Spec(shape, torch.int8), "weight_scale": Spec((*rows, 1), torch.float32)}
        else:
            raise NotImplementedError(f"The pack does not write {self.name}.")
        return tensors | {MARKER: Spec((len(json.dumps(self.marker(*shape[:-2]))),), torch.uint8)}

    def nbytes(self, *shape: int) -> int:
        return sum(spec.nbytes for spec in self.specs(*shape).values())

    @property
    def stays_weight_only(self) -> bool:
        """Whether a layer must still be weight-only after the pack has quantized it again.

        Its maker ruled out one way of rounding activations. Only these formats round them as the pack does. On FP8,
        converters set the key on whole models, against a rounding with 3 bits of mantissa and no rotation.
        """
        return self.weight_only and self.name in (INT8, W6A8, W4A8) and bool(self.rotation)

    @property
    def label(self) -> str:
        """Its short name."""
        if self.name == W6A8:
            return f"W6A8 group {self.group_size}"
        return {W4A8: "W4A8", INT8: "INT8 convrot" if self.rotation else "INT8"}.get(self.name, self.name)

    def __str__(self) -> str:
        sizes = [f"{word} {size}" for word, size in (("group", self.group_size), ("rotation", self.rotation)) if size]
        return ", ".join([self.name, *sizes, *(["weight only"] if self.weight_only else [])])


def check_rotation(stored: Format, k: int) -> None:
    if stored.rotation not in (4, 16, 64, 256, 1024, 4096) or k % stored.rotation:
        raise W6A8Error(f"rotation {stored.rotation} is not a power of 4 that divides the {k} columns", REDOWNLOAD)


def check_w6a8(stored: Format, tensors: Mapping[str, Spec]) -> tuple[int, int]:
    """Check the tensors of a 6-bit layer from any converter. Returns the shape of its weight, or of one expert."""
    for name in ("weight", "weight_s_rel", "weight_s_channel"):
        if name not in tensors:
            raise W6A8Error(f"its {name} is missing", REDOWNLOAD)
    shape, dtype = tensors["weight"]
    if len(shape) not in (2, 3) or shape[-1] % 24 or not shape[-1] or dtype not in (torch.int8, torch.uint8):
        raise W6A8Error(f"its weight, {dtype} of shape {shape}, is not packed 6-bit data", REDOWNLOAD)
    n, k = shape[-2], shape[-1] // 3 * 4
    check_group_size(stored.group_size, k)
    check_rotation(stored, k)
    readable = {"weight_s_rel": (torch.uint8, torch.float32), "weight_s_channel": (torch.float16, torch.bfloat16)}
    for name, others in readable.items():
        wanted, found = stored.specs(*shape[:-1], k)[name], tensors[name]
        if found.shape != wanted.shape or found.dtype not in (wanted.dtype, *others):
            raise W6A8Error(
                f"its {name} is {found.dtype} of shape {found.shape}, not {wanted.dtype} of shape {wanted.shape}",
                REDOWNLOAD,
            )
    return n, k
