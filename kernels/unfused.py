"""The parts of a `Fusion` as separate torch calls, for kernels that do not absorb them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from . import codec
from .backend import Kernel
from .types import GATES, NORMS, Call, Fusion, Layer, LayerSpec, Run


def _by_runs(x: Tensor, vectors: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both in shapes that broadcast each vector over its run of rows."""
    if index is not None:
        vectors = vectors.reshape(-1, x.shape[-1])[index]
    elif x.dim() == vectors.dim() == 3 and vectors.shape[1] > 1:
        vectors = vectors.expand(len(x), -1, -1)
    vectors = vectors.reshape(-1, 1, x.shape[-1])
    return x.reshape(len(vectors), -1, x.shape[-1]), vectors


def _normed(x: Tensor, fusion: Fusion) -> Tensor:
    weight, bias = (vector if vector is None else vector.to(x.dtype) for vector in (fusion.act_weight, fusion.act_bias))
    if fusion.act == "layer_norm":
        out = functional.layer_norm(x, x.shape[-1:], weight, bias, fusion.eps)
    else:
        out = functional.rms_norm(x, x.shape[-1:], weight, fusion.eps)
        out = out if bias is None else out + bias
    scale, shift, index = fusion.scale, fusion.shift, fusion.vector_index
    if scale is not None and shift is not None and scale.shape == shift.shape:
        out = torch.addcmul(_by_runs(out, shift, index)[1], *_by_runs(out, 1 + scale, index))
    else:
        out = out if scale is None else torch.mul(*_by_runs(out, 1 + scale, index)).view(x.shape)
        out = out if shift is None else torch.add(*_by_runs(out, shift, index))
    return out.reshape(x.shape).to(x.dtype)  # autocast widens a norm


def activate(x: Tensor, fusion: Fusion) -> Tensor:
    """The input of the linear layer itself."""
    if fusion.prefix is not None:
        return torch.cat((fusion.prefix, activate(x, Fusion(fusion.act))), dim=-1)
    if fusion.act in NORMS:
        return _normed(x, fusion)
    if fusion.act == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    if fusion.act == "gelu":
        return functional.gelu(x)
    if fusion.act == "silu":
        return functional.silu(x)
    if fusion.act == "sigmoid_gate":
        assert fusion.scale is not None
        return torch.mul(*_by_runs(x, fusion.scale.sigmoid(), fusion.vector_index)).reshape(x.shape)
    if fusion.act is None:
        return x
    first, second = x.chunk(2, dim=-1)
    return functional.silu(first) * second if fusion.act == "swiglu" else first * functional.gelu(second)


def add_residual(out: Tensor, fusion: Fusion) -> Tensor:
    residual, gate = fusion.residual, fusion.residual_scale
    if residual is None:
        return out
    if gate is None:
        return residual.add_(out) if fusion.in_place else residual + out
    base, gate = _by_runs(residual, gate, fusion.vector_index)
    if not fusion.in_place:
        return torch.addcmul(base, out.reshape(base.shape), gate).view(residual.shape)
    base.addcmul_(out.reshape(base.shape), gate)
    return residual


def _add_branches(out: Tensor, activated: Tensor, layers: Sequence[Layer]) -> None:
    rows = activated.reshape(-1, activated.shape[-1])
    parts = out.view(len(rows), -1).split([layer.spec.weight.n for layer in layers], dim=1)
    for part, layer in zip(parts, layers, strict=True):
        if layer.down is not None and layer.up is not None:
            part.addmm_(codec.product(rows, layer.down.t()), layer.up.t())


def _leaves_branch(kernel: Kernel, call: Call) -> bool:
    return "branch" in call.fusions - kernel.fuses or any(layer.rank % 8 for layer in call.layers)


def absorbs_residual(kernel: Kernel, call: Call) -> bool:
    """Otherwise torch adds it, in one step after all else."""
    return call.has_residual and "residual" in kernel.fuses and not _leaves_branch(kernel, call)


def bind(kernel: Kernel, call: Call) -> Run:
    """`kernel`, with torch around it for whatever it does not absorb."""
    missing = call.fusions - kernel.fuses
    branch_after = _leaves_branch(kernel, call)
    residual_after = call.has_residual and not absorbs_residual(kernel, call)
    # A branch without an INT8 `down` reads the layer's input itself, so that must exist.
    needs_input = branch_after or any(layer.rank and not layer.has_int8_down for layer in call.layers)
    act_before = call.act is not None and (needs_input or bool(missing & {call.act, "prefix"}))
    if not (act_before or branch_after or residual_after):
        return kernel.bind(call)

    if act_before:
        call = call._replace(shape=(*call.shape[:-1], call.k), act=None, has_prefix=False)
    if branch_after:
        call = call._replace(layers=tuple(LayerSpec(layer.weight, 0, False) for layer in call.layers))
    inner = kernel.bind(call._replace(has_residual=call.has_residual and not residual_after))

    def run(x: Tensor, layers: Sequence[Layer], fusion: Fusion) -> Tensor:
        absorbed = fusion._replace(residual=None, residual_scale=None) if residual_after else fusion
        if act_before:
            x, absorbed = activate(x, fusion).contiguous(), absorbed._replace(act=None, prefix=None)
        if not branch_after:
            out = inner(x, layers, absorbed)
        else:
            out = inner(x, [layer._replace(down=None, up=None, down_int8=None) for layer in layers], absorbed)
            _add_branches(out, x, layers)
        return add_residual(out, fusion) if residual_after else out

    return run


def fusion_for(
    n: int, x: Tensor, act: str | None, act_weight: Tensor | None, eps: float,
    residual: Tensor | None, residual_scale: Tensor | None,
) -> Fusion | None:  # fmt: skip
    """The arguments of `linear_input_act` for a layer of n outputs. None if the kernels cannot take them."""
    act = None if act == "none" else act
    if act not in (None, *GATES, "rms_norm"):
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
