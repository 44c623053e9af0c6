"""The parts of a `Fusion` as separate torch calls, for kernels that do not absorb them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .types import Fusion, LinearKernel, Packed

GATES = ("gelu_tanh", "swiglu")  # the activations that may follow a lead
ACTIVATIONS = (*GATES, "rms_norm")


def activate(x: Tensor, fusion: Fusion) -> Tensor:
    """The input of the linear layer itself."""
    if fusion.lead is not None:
        return torch.cat((fusion.lead, activate(x, Fusion(fusion.act))), dim=-1)
    if fusion.act == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    if fusion.act == "swiglu":
        gate, value = x.chunk(2, dim=-1)
        return functional.silu(gate) * value
    if fusion.act == "rms_norm":
        return functional.rms_norm(x, x.shape[-1:], fusion.act_weight, fusion.eps)
    return x


def finish(out: Tensor, activated: Tensor, fusion: Fusion) -> Tensor:
    if fusion.down is not None and fusion.up is not None:
        out.view(-1, len(fusion.up)).addmm_(
            functional.linear(activated, fusion.down).view(-1, len(fusion.down)), fusion.up.t()
        )
    return add_residual(out, fusion)


def add_residual(out: Tensor, fusion: Fusion) -> Tensor:
    if fusion.residual is not None and fusion.residual_scale is not None:
        out = torch.addcmul(fusion.residual, out, fusion.residual_scale)
    return out


def around(plain: Callable[[Tensor, Packed, Tensor | None], Tensor]) -> LinearKernel:
    """A whole kernel from one that takes a matrix and fuses nothing."""

    def kernel(x: Tensor, weight: Packed, bias: Tensor | None, fusion: Fusion | None) -> Tensor:
        if fusion is not None:
            x = activate(x, fusion)
        out = plain(x.view(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
        return out if fusion is None else finish(out, x, fusion)

    return kernel


def fusion_for(
    n: int, x: Tensor, act: str | None, act_weight: Tensor | None, eps: float,
    residual: Tensor | None, residual_scale: Tensor | None,
) -> Fusion | None:  # fmt: skip
    """The arguments of `linear_input_act` for a layer of n outputs. None if the kernels cannot take them."""
    act = None if act == "none" else act
    if act not in (None, *ACTIVATIONS):
        return None
    if act_weight is not None and (act_weight.device != x.device or act_weight.shape != x.shape[-1:]):
        return None
    if residual is None:
        return Fusion(act, act_weight, eps)
    if residual_scale is None or residual_scale.shape[-1:] != (residual_scale.numel(),):
        return None
    if residual.shape != (*x.shape[:-1], n) or not residual.dtype == residual_scale.dtype == x.dtype:
        return None
    return Fusion(act, act_weight, eps, residual, residual_scale.reshape(-1).expand(n))
