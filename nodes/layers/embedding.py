"""The module that holds an INT8 token embedding."""

from __future__ import annotations

from functools import cache
from typing import Any

import comfy.ops
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...ops.formats import INT8
from ...ops.tensor import layout
from ..host import compat
from .base import PackedLayer

_MixedEmbedding: Any = comfy.ops.mixed_precision_ops().Embedding
_SETTINGS = (
    "num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"
)  # fmt: skip


def is_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and hasattr(module, "comfy_cast_weights")


class W6A8Embedding(PackedLayer):
    """Only the rows that are looked up are decoded. The pack's layout puts a tied head on the pack's kernels."""

    convert_weight = compat.MixedLinear.convert_weight
    set_weight = compat.MixedLinear.set_weight
    _apply = compat.MixedLinear._apply

    @classmethod
    def replaces(cls, module: Any) -> bool:
        return (
            is_table(module) and layout.is_packed(module.weight) and isinstance(layout.format_of(module.weight), INT8)
        )

    @classmethod
    def like(cls, module: Any, weight_only: bool) -> PackedLayer:
        return cls.around(module, module.weight, weight_only)

    @staticmethod
    def around(table: Any, weight: QuantizedTensor, weight_only: bool) -> PackedLayer:
        """`table` with another weight. It keeps its own class too, since Gemma's scales what it looks up."""
        kind: type = type(table)
        twin: Any = object.__new__(_packed_class(kind))
        nn.Module.__init__(twin)
        vars(twin).update({name: getattr(table, name) for name in _SETTINGS})
        twin._hold(weight, None, weight_only)
        twin._full_precision_mm = True  # a lookup has no kernel to warm up
        return twin

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        self.calls["lookup"] += 1
        return super().forward(*args, **kwargs)

    def forward_comfy_cast_weights(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """ComfyUI's own lookup takes the table for INT8 even when dynamic VRAM has just patched it in floats."""
        with comfy.ops.CastBiasWeightContext(
            self, None, self.weight.dtype, input.device, offloadable=True, want_requant=True
        ) as (table, _):
            if isinstance(table, QuantizedTensor):
                rows = table.layout_cls.dequantize_embedding(table._qdata, table._params, input)
            else:
                rows = nn.functional.embedding(input, table)
        return rows.to(out_dtype or rows.dtype)


@cache
def _packed_class(kind: type) -> type:
    if issubclass(kind, W6A8Embedding):
        return kind
    own = () if issubclass(_MixedEmbedding, kind) else (kind,)
    return type(W6A8Embedding.__name__, (W6A8Embedding, *own, _MixedEmbedding), {})
