"""W6A8: 6-bit codes under an FP8 scale for each group and a float32 scale for each row, which decode to INT8."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from ... import kernels
from ...kernels import codec, gptq
from ..errors import REDOWNLOAD, W6A8Error
from ..quantize import quantizer
from ..quantize.encoding import Encoded, Task, with_feedback
from .base import OwnFormat
from .decoding import BYTES, Decoded, LayerTensors, Tensors, as_fp8
from .entry import Entry
from .w4a8 import W4A8

# The types that other converters give the scales.
_ALSO_READ = {"weight_s_rel": (torch.uint8, torch.float32), "weight_s_channel": (torch.float16, torch.bfloat16)}


class W6A8(OwnFormat):
    name = "w6a8_int8"
    option = "w6a8"
    bits = 6
    is_grouped = is_always_rotated = True
    typical_errors: ClassVar = {16: 0.0197, 32: 0.0226, 64: 0.0249}
    most_error = 0.05
    oldest_comfyui = (0, 38, 0)
    stand_in = W4A8.name

    @property
    def label(self) -> str:
        return f"W6A8 group {self.group_size}"

    def matches(self, parts: Mapping[str, Entry]) -> bool:
        if "weight" not in parts or "weight_s_rel" not in parts:
            return False
        groups = parts["weight_s_rel"].spec.shape[-1:]
        return parts["weight"].spec.shape[-1:] == tuple(count * self.group_size // 4 * 3 for count in groups)

    def _encode(self, weight: Tensor, task: Task) -> Encoded:
        if task.hessian is not None:
            return with_feedback(weight, task, self.group_size, self.rotation, gptq.six_bit_grid, codec.pack)
        packed, error = quantizer.quantize(
            weight, self.group_size, task.effort,
            rotation=self.rotation, device=task.device, seed=task.seed, tick=task.tick,
        )  # fmt: skip
        scales = {"weight_s_rel": as_fp8(packed.group_scales), "weight_s_channel": packed.row_scales}
        return Encoded({"weight": packed.codes} | scales, float(error))

    def _checked_shape(self, parts: Mapping[str, Entry]) -> tuple[int, int]:
        for name in ("weight", *_ALSO_READ):
            if name not in parts:
                raise W6A8Error(f"its {name} is missing", REDOWNLOAD)
        shape, dtype = parts["weight"].spec
        if len(shape) not in (2, 3) or shape[-1] % 24 or not shape[-1] or dtype not in BYTES:
            raise W6A8Error(f"its weight, {dtype} of shape {shape}, is not packed 6-bit data", REDOWNLOAD)
        n, k = shape[-2], shape[-1] // 3 * 4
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

        def rows(t: Tensors, span: slice) -> Tensor:
            scales = t["weight_s_rel"][span]
            scales = scales.view(torch.uint8) if scales.element_size() == 1 else scales
            tensors = t["weight"][span].view(torch.int8), scales, t["weight_s_channel"][span].float()
            return kernels.dequantize(kernels.Packed(*tensors, self.group_size, self.rotation))

        return Decoded("W6A8", self.bits, shape, rows)
