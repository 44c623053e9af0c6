"""What W6A8, W5A8 and W3A8 share: rows of two bit planes, an FP8 scale for each group and a float32 one for each row.

Their codes decode to INT8. The codec is the pack's own, as comfy-kitchen 0.2.31 has none of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ... import kernels
from ...kernels import Packed, codec, gptq
from ...kernels.types import CODEBOOK_BITS
from ..errors import REDOWNLOAD, W6A8Error
from ..quantize import quantizer
from ..quantize.encoding import Encoded, Task, with_feedback
from .base import OwnFormat
from .decoding import BYTES, DENSE, Decoded, LayerTensors, Tensors, as_fp8
from .entry import Entry
from .w4a8 import W4A8

# The types that other converters give the scales.
_ALSO_READ = {"weight_s_rel": (torch.uint8, torch.float32), "weight_s_channel": (torch.float16, torch.bfloat16)}


def stored_tensors(packed: Packed) -> dict[str, Tensor]:
    scales = {"weight_s_rel": as_fp8(packed.group_scales), "weight_s_channel": packed.row_scales}
    return {"weight": packed.codes} | scales | ({} if packed.codebook is None else {"weight_codebook": packed.codebook})


class Planes(OwnFormat):
    is_grouped = is_always_rotated = True
    stand_in = W4A8.name

    @property
    def label(self) -> str:
        return f"W{self.bits}A8 group {self.group_size}"

    def matches(self, parts: Mapping[str, Entry]) -> bool:
        if "weight" not in parts or "weight_s_rel" not in parts:
            return False
        groups = parts["weight_s_rel"].spec.shape[-1:]
        return parts["weight"].spec.shape[-1:] == tuple(count * self.group_size * self.bits / 8 for count in groups)

    def _checked_shape(self, parts: Mapping[str, Entry]) -> tuple[int, int]:
        for name in ("weight", *_ALSO_READ):
            if name not in parts:
                raise W6A8Error(f"its {name} is missing", REDOWNLOAD)
        shape, dtype = parts["weight"].spec
        run = 8 * self.bits // codec.PLANES[self.bits][-1]  # bytes of the columns that fill 8 bytes of the top plane
        if len(shape) not in (2, 3) or shape[-1] % run or not shape[-1] or dtype not in BYTES:
            raise W6A8Error(f"its weight, {dtype} of shape {shape}, is not packed {self.bits}-bit data", REDOWNLOAD)
        n, k = shape[-2], shape[-1] * 8 // self.bits
        quantizer.check_group_size(self.group_size, k)
        self.check_rotation(k)

        for name, others in _ALSO_READ.items():
            wanted, found = self.specs(*shape[:-1], k)[name], parts[name].spec
            if found.shape != wanted.shape or found.dtype not in (wanted.dtype, *others):
                raise W6A8Error(
                    f"its {name} is {found.dtype} of shape {found.shape}, not {wanted.dtype} of shape {wanted.shape}",
                    REDOWNLOAD,
                )
        return n, k

    def decode(self, layer: LayerTensors) -> Decoded:
        shape = self._checked_shape(layer.parts)
        layer.take_matrix("weight", *BYTES)
        layer.taken |= {part: layer.parts[part] for part in _ALSO_READ}
        if self.bits in CODEBOOK_BITS:
            layer.take("weight_codebook", DENSE, (1 << self.bits,))

        def rows(t: Tensors, span: slice) -> Tensor:
            scales = t["weight_s_rel"][span]
            scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
            tensors = t["weight"][span].view(torch.int8), scales, t["weight_s_channel"][span].float()
            codebook = t["weight_codebook"].float() if "weight_codebook" in t else None
            return kernels.dequantize(Packed(*tensors, self.group_size, self.rotation, self.bits, codebook))

        return Decoded(f"W{self.bits}A8", self.bits, shape, rows)


class EvenPlanes(Planes):
    """Its codes are evenly spaced, and the pack searches for their scales."""

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        if task.hessian is not None:
            grid, pack = partial(gptq.uniform_grid, self.bits), partial(codec.pack, bits=self.bits)
            return with_feedback(weight, task, self.group_size, self.rotation, grid, pack)
        packed, error = quantizer.quantize(
            weight, self.group_size, task.effort,
            bits=self.bits, rotation=self.rotation, device=task.device, seed=task.seed, tick=task.tick,
        )  # fmt: skip
        return Encoded(stored_tensors(packed), float(error))
