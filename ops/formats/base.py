"""What a format is. Its class holds the facts of the format, and an instance the sizes of one layer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import REDOWNLOAD, W6A8Error
from ..quantize.encoding import Encoded, Task
from .decoding import Decoded, LayerTensors
from .entry import Entry, Spec
from .marker import MARKER, WEIGHT_ONLY, marker_tensor


@dataclass(frozen=True)
class Format:
    """One of the ways in which ComfyUI stores a layer."""

    group_size: int = 0  # 0 where there is one scale a row
    rotation: int = 0  # 0 where the weight is not rotated
    weight_only: bool = False  # its marker has `WEIGHT_ONLY`

    name = ""  # in a marker
    bits: ClassVar[int] = 8  # a weight, without its scales
    is_grouped: ClassVar[bool] = False
    is_always_rotated: ClassVar[bool] = False
    padding: ClassVar[int] = 0  # both sides of the weight are filled with zeros up to a multiple of this
    most_error: ClassVar[float] = 0.04  # relative L2 of a sound weight, with room for calibration, which raises it
    loads_in_stock: ClassVar[bool] = True  # False while no release of ComfyUI is known to load it
    oldest_comfyui: ClassVar[tuple[int, int, int]] = (0, 33, 0)  # that loads it without the pack
    # The name of a format with the same tensors, under which an older ComfyUI takes them. Converters use it too.
    stand_in: ClassVar[str] = ""

    def decode(self, layer: LayerTensors) -> Decoded:
        """Claim and check the layer's tensors."""
        raise NotImplementedError

    @classmethod
    def claims_unnamed(cls, marker: Mapping[str, Any]) -> bool:
        """Whether a marker that names no format is of this one."""
        return False

    def may_be_padded(self, weight: Entry) -> bool:
        """Whether decoding it may give a weight of another shape than the model's."""
        return False

    def matches(self, parts: Mapping[str, Entry]) -> bool:
        """Whether tensors that are labelled as its `stand_in` are really of this format."""
        return False

    @property
    def is_own(self) -> bool:
        """Whether the pack has kernels for it."""
        return False

    @property
    def label(self) -> str:
        """Its short name, for people."""
        return self.name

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

    def check_rotation(self, k: int) -> None:
        if self.rotation not in (4, 16, 64, 256, 1024, 4096) or k % self.rotation:
            raise W6A8Error(f"rotation {self.rotation} is not a power of 4 that divides the {k} columns", REDOWNLOAD)

    def __str__(self) -> str:
        sizes = [f"{word} {size}" for word, size in (("group", self.group_size), ("rotation", self.rotation)) if size]
        return ", ".join([self.name, *sizes, *(["weight only"] if self.weight_only else [])])


@dataclass(frozen=True)
class Dense(Format):
    """A layer that is not quantized. It has no marker, and is named for its dtype."""

    name: str = field(kw_only=True)

    @classmethod
    def of(cls, dtype: torch.dtype) -> Dense:
        return cls(name=str(dtype).removeprefix("torch."))


class OwnFormat(Format):
    """One that the pack writes, and runs on its kernels."""

    option: ClassVar[str] = ""  # the value of the option `format` that asks for it. Without one, only a merge writes it
    # Relative weight error by the group sizes that the pack writes, the usual one first. Rotated rows are close to
    # Gaussian, so it hardly depends on the layer, and a plan needs no trial runs.
    typical_errors: ClassVar[Mapping[int, float]]

    @classmethod
    def usual(cls, rotation: int, group_size: int = 0) -> OwnFormat:
        """With `group_size` where the format offers it."""
        return cls(group_size if group_size in cls.typical_errors else next(iter(cls.typical_errors)), rotation)

    @property
    def is_own(self) -> bool:
        return bool(self.rotation)

    @property
    def typical_error(self) -> float | None:
        return self.typical_errors.get(self.group_size)

    @property
    def is_slow_in_stock(self) -> bool:
        """ComfyUI's kernels for the grouped formats are made for a rotation of 256."""
        return self.is_grouped and self.rotation != 256

    def _specs(self, rows: tuple[int, ...], k: int) -> dict[str, Spec]:
        """Those of a grouped format."""
        return {
            "weight": Spec((*rows, k * self.bits // 8), torch.int8),
            "weight_s_rel": Spec((*rows, k // self.group_size), torch.float8_e4m3fn),
            "weight_s_channel": Spec(rows, torch.float32),
        }

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        """The tensors of an [n, k] weight, without the marker."""
        raise NotImplementedError

    def specs(self, *shape: int) -> dict[str, Spec]:
        """The tensors that the pack writes for an [n, k] weight or an [experts, n, k] bank, by their last names."""
        marker = Spec((len(json.dumps(self.marker(*shape[:-2]))),), torch.uint8)
        return self._specs(shape[:-1], shape[-1]) | {MARKER: marker}

    def nbytes(self, *shape: int) -> int:
        return sum(spec.nbytes for spec in self.specs(*shape).values())

    def encode(self, weight: Tensor, task: Task) -> Encoded:
        tensors, error = self._encode(weight.flatten(0, -2), task)  # rows are independent, so a bank is one tall weight
        tensors[MARKER] = marker_tensor(self.marker(*weight.shape[:-2]))
        specs = self.specs(*weight.shape)
        return Encoded({part: tensor.reshape(specs[part].shape) for part, tensor in tensors.items()}, error)
