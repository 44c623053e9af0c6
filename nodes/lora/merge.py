"""Patches that cannot run beside a quantized weight are merged into it, and it is quantized again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.lora
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout
from torch import Tensor

from ... import kernels
from ...kernels import Packed
from ...kernels.log import warn_once
from ...ops.errors import W6A8Error
from ...ops.tensor import layout
from .adapters import Patch


class Storage(NamedTuple):
    """How a layer's quantized matrix differs from the weight of a dense model, which is what patches are made for."""

    experts: int = 0  # a bank holds them one below the other
    smoothing: Tensor | None = None  # AWQ moves this factor of each column from the weight to the input
    why_merged: str = ""  # if the layer can run no branch
    stays_dense: bool = False  # while a patch is merged into it, which then adds no error

    def dense_shape(self, weight: Tensor) -> tuple[int, ...]:
        rows, columns = weight.shape
        return (self.experts, rows // self.experts, columns) if self.experts else (rows, columns)

    def dense(self, weight: QuantizedTensor, **comfyui_options: object) -> Tensor:
        """In float32. ComfyUI calls it as a layer's `convert_weight`."""
        if layout.is_own(weight):
            dense = kernels.dequantize(layout.unwrap(weight))
        else:
            dense = weight.to(torch.float32).dequantize().float()
        if self.smoothing is not None:
            dense = dense * self.smoothing.to(dense)
        return dense.reshape(self.dense_shape(weight))

    def matrix(self, dense: Tensor) -> Tensor:
        matrix = dense.flatten(0, -2)
        return matrix if self.smoothing is None else matrix / self.smoothing.to(matrix)


PLAIN = Storage()


def patched_dense(
    weight: QuantizedTensor, patches: Sequence[Any], key: str, device: torch.device, storage: Storage = PLAIN
) -> Tensor:
    """The weight of a dense model, in float32, on `device`."""
    dense = storage.dense(weight.to(device))
    reads_original = any(
        isinstance(value, tuple) and len(value) == 2 and value[0] == "model_as_lora" for _, value, *_ in patches
    )
    originals = {key: [(dense.clone(), None)]} if reads_original else None
    return comfy.lora.calculate_weight(patches, dense, key, original_weights=originals)


def _named_rows(patches: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """For each row of the stored matrix, whether a patch is for it."""
    named = torch.zeros(shape[:-1], dtype=torch.bool)
    for patch in patches:
        offset = Patch(*patch).offset
        (named.narrow(*offset) if offset and offset[0] < named.dim() else named).fill_(True)
    return named.flatten()


def _with_rows(old: Packed, new: Packed, rows: Tensor) -> Packed:
    """`old` with the `rows` of `new`. Each row has scales of its own."""
    group_scales = new.group_scales
    if group_scales.dtype != old.group_scales.dtype:  # another converter's file has them in float32
        group_scales = group_scales.view(torch.float8_e4m3fn).float()
    return old._replace(
        codes=torch.where(rows[:, None], new.codes, old.codes),
        group_scales=torch.where(rows[:, None], group_scales, old.group_scales),
        row_scales=torch.where(rows, new.row_scales, old.row_scales),
    )


def _tensor_scale(weight: QuantizedTensor, matrix: Tensor) -> Tensor | str:
    """Where all rows of a float format share a scale, it only ever doubles, which rounds none of them again."""
    scale = weight._params.scale
    if scale.numel() > 1 or issubclass(weight.layout_cls, TensorWiseINT8Layout):
        return "recalculate"
    largest = float(weight.to(torch.float32).dequantize().abs().max())
    if not largest:
        return "recalculate"
    growth = float(matrix.abs().max()) / largest
    return scale * 2 ** math.ceil(math.log2(growth)) if 1 + 1e-6 < growth < math.inf else scale


def _in_other_format(weight: QuantizedTensor, matrix: Tensor, named: Tensor, seed: int) -> QuantizedTensor:
    """Rounding to the nearest gives the rows that are not `named` their values back. Rounding at random may not."""
    scale = _tensor_scale(weight, matrix)
    if weight._params.scale.dtype == torch.float8_e8m0fnu:  # kitchen's GPU kernel for MXFP8 takes no float32
        matrix = matrix.bfloat16()
    result = weight.requantize_from_float(matrix, scale=scale, stochastic_rounding=seed)
    if not named.all():
        nearest = weight.requantize_from_float(matrix, scale=scale)
        if torch.equal(nearest._params.scale.float(), result._params.scale.float()):
            others = (~named).nonzero().flatten()
            result._qdata.view(torch.uint8)[others] = nearest._qdata.view(torch.uint8)[others]
    return result.to("cpu").to(weight.dtype)  # both at once would dequantize it, under inference mode


def merged(
    weight: QuantizedTensor, patches: Sequence[Any], key: str, device: torch.device, storage: Storage = PLAIN
) -> QuantizedTensor:
    """`weight` with `patches` in it, in its own format again, in RAM. Rows that they do not name keep their values."""
    at_work, seed = weight.to(device), comfy.utils.string_to_seed(key)
    matrix = storage.matrix(patched_dense(at_work, patches, key, device, storage))
    named = _named_rows(patches, storage.dense_shape(weight))
    if not layout.is_own(weight):
        return _in_other_format(at_work, matrix, named, seed)

    if matrix.shape[1] % layout.unwrap(weight).rotation:
        problem = f"a patch widens it to {matrix.shape[1]} columns, which its format cannot hold"
        raise W6A8Error(problem, "Name the layer in `keep`, or quantize after the LoRA", layer=key)
    packed = layout.unwrap(at_work.requantize_from_float(matrix, stochastic_rounding=seed).to("cpu"))
    if not named.all():
        packed = _with_rows(layout.unwrap(weight.to("cpu")), packed, named)
    return layout.wrap(packed, weight.dtype, weight._layout_cls.endswith(layout.WEIGHT_ONLY))


class Merge:
    """It is made once, wherever the layer is."""

    def __init__(self, key: str, patches: Sequence[Patch], reason: str, storage: Storage) -> None:
        self.key, self.patches, self.reason, self.storage = key, tuple(patches), reason, storage
        self._weight: Tensor | None = None

    def weight(self, original: QuantizedTensor, device: torch.device) -> Tensor:
        if self._weight is None and self.storage.stays_dense:
            dense = patched_dense(original, self.patches, self.key, device, self.storage)
            self._weight = self.storage.matrix(dense).to("cpu", original.dtype)
        if self._weight is None:
            warn_once(
                f"layers are merged and quantized again, because of {self.reason}, which adds noise. "
                "To avoid that, merge into the original model and quantize after that."
            )
            self._weight = merged(original, self.patches, self.key, device, self.storage)
        return self._weight
