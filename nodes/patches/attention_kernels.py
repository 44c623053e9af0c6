"""The attention kernels that are installed, and what a call asks of them. All take ComfyUI's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from comfy.ldm.modules import attention as comfy_attention
from torch import Tensor
from torch.nn.attention import SDPBackend

from .sdpa_flags import quick_sdpa_kernel

Kernel = Callable[..., Tensor]

LONGEST = 8192  # tokens. Longer sequences rank the kernels as this does

_SDPA = {
    "torch_flash": SDPBackend.FLASH_ATTENTION,
    "torch_cudnn": SDPBackend.CUDNN_ATTENTION,
    "torch_efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Under ComfyUI's names, with whether each takes a mask. Those that do not would quietly run torch's kernel.
_REGISTERED = {"xformers": True, "flash": False, "comfy_kitchen_int8": True, "sage": False}


class Call(NamedTuple):
    """What decides which kernel is the fastest."""

    comfy_function: str  # the name of the function that ComfyUI would run
    device: torch.device
    dtype: torch.dtype
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    width: int
    mask_dtype: torch.dtype | None = None
    mask_per_query: bool = False  # else one row serves all queries
    heads_first: bool = False  # [batch, heads, tokens, width], else [batch, tokens, heads * width]

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def comfy_kernel(self) -> str:
        return self.comfy_function.removeprefix("attention_")

    def shape_class(self) -> Call:
        """Calls of one class share a ranking."""
        return self._replace(
            batch=_power_of_two(self.batch),
            queries=_power_of_two(min(self.queries, LONGEST)),
            keys=_power_of_two(min(self.keys, LONGEST)),
        )


def _power_of_two(count: int) -> int:
    return 1 << round(math.log2(count))


def describe(function: str, q: Tensor, k: Tensor, heads: int, mask: Tensor | None, heads_first: bool) -> Call:
    if heads_first:
        batch, heads, queries, width = q.shape
        kv_heads, keys = k.shape[1:3]
    else:
        batch, queries, width = q.shape[0], q.shape[1], q.shape[2] // heads
        kv_heads, keys = k.shape[2] // width, k.shape[1]
    sizes = (batch, heads, kv_heads, queries, keys, width)
    if mask is None:
        return Call(function, q.device, q.dtype, *sizes, heads_first=heads_first)
    return Call(function, q.device, q.dtype, *sizes, mask.dtype, mask.dim() > 1 and mask.shape[-2] > 1, heads_first)


def _sdpa(
    backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None,
    skip_reshape: bool = False, skip_output_reshape: bool = False, scale: float | None = None, **unused: Any,
) -> Tensor:  # fmt: skip
    """ComfyUI's own call of torch sets the order of the backends itself."""
    if not skip_reshape:
        width = q.shape[-1] // heads
        q, k, v = (t.unflatten(-1, (-1, width)).transpose(1, 2) for t in (q, k, v))
    if mask is not None and mask.dim() == 3:  # the first axis is the batch
        mask = mask[:, None]
    elif mask is not None and mask.dim() < 3:
        mask = mask.view(1, 1, *torch.atleast_2d(mask).shape)
    with quick_sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def is_exact(name: str) -> bool:
    """Whether the kernel leaves q, k and v in their dtype."""
    return "int8" not in name and "sage" not in name


def candidates(call: Call) -> dict[str, Kernel]:
    """By name, with ComfyUI's own first."""
    found = {call.comfy_kernel: getattr(comfy_attention, call.comfy_function)}
    found |= {name: partial(_sdpa, backend) for name, backend in _SDPA.items()}
    for name, takes_mask in _REGISTERED.items():
        function = comfy_attention.get_attention_function(name, None)
        if function is not None and (takes_mask or call.mask_dtype is None):
            found.setdefault(name, function)
    return found
