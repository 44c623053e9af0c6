"""LayerNorm and RMSNorm: torch's, comfy-kitchen's, and one that is written out. Then their modulation."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .....kernels.types import HEAD_WIDTHS
from ...qk_norm import head_norm
from ..forms import Copied, Form, Normed, OnePlus, Product, Repeated, RmsStage, Widened
from ..operations import Operation
from ..trace import Pattern, Trace, as_row_vectors
from .kitchen import kitchen_ops

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_RMS_ADALN = kitchen_ops("rms_adaln")


def _source(trace: Trace, x: Tensor) -> Tensor | Product | None:
    form = trace.values.form(x)
    return form.source if isinstance(form, (Widened, Copied)) else trace.source(x)


def _norm(trace: Trace, operation: Operation, kind: str, given: dict[str, Any], eps: float) -> Any:
    x = given["input"]
    vectors = {name: given[name] for name in ("weight", "bias") if given.get(name) is not None}
    vectors = {name: trace.weight(operation, vector, x) for name, vector in vectors.items()}
    if any(vector is None for vector in vectors.values()) or (source := _source(trace, x)) is None:
        return NotImplemented
    if x.ndim == 4 and x.shape[3] in HEAD_WIDTHS and "bias" not in vectors:  # where nothing takes the norm over
        operation = Operation(head_norm, (x, vectors.get("weight"), eps, kind == "layer_norm"), {})
    return trace.values.result_of(operation, Normed(source, kind, eps, **vectors), x.shape, x.dtype)


def _is_over_rows(given: dict[str, Any]) -> bool:
    return tuple(given["normalized_shape"]) == given["input"].shape[-1:]


def layer_norm(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "normalized_shape", "weight", "bias", "eps")
    if not _is_over_rows(given):
        return NotImplemented
    return _norm(trace, operation, "layer_norm", given, given.get("eps", 1e-5))


def _rms_eps(given: dict[str, Any]) -> float:
    return _FLOAT32_EPS if given.get("eps") is None else given["eps"]


def rms_norm(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "normalized_shape", "weight", "eps")
    return _norm(trace, operation, "rms_norm", given, _rms_eps(given)) if _is_over_rows(given) else NotImplemented


def own_head_norm(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "weight", "eps", "centred")
    return _norm(trace, operation, "layer_norm" if given.get("centred") else "rms_norm", given, _rms_eps(given))


def adaln(trace: Trace, operation: Operation) -> Any:
    """comfy-kitchen's norm with a scale and a shift."""
    x, *vectors, eps = operation.args
    scale, shift = (trace.row_vectors(operation, vector, x) for vector in vectors)
    if scale is None or shift is None or not x.dtype == scale.tensor.dtype == shift.tensor.dtype:
        return NotImplemented
    if (source := _source(trace, x)) is None:
        return NotImplemented
    kind = "rms_norm" if operation.function in _RMS_ADALN else "layer_norm"
    return trace.values.result_of(operation, Normed(source, kind, eps, scale=scale, shift=shift), x.shape, x.dtype)


def square(trace: Trace, operation: Operation) -> Any:
    x, *exponent = operation.operands
    is_square = not exponent or (len(exponent) == 1 and isinstance(exponent[0], (int, float)) and exponent[0] == 2)
    if not is_square or not isinstance(x, Tensor) or x.ndim < 2 or (source := _source(trace, x)) is None:
        return NotImplemented
    return trace.values.result_of(operation, RmsStage(source, "squares"), x.shape, x.dtype)


def mean(trace: Trace, operation: Operation) -> Any:
    given = operation.named("input", "dim", "keepdim")
    x = given.get("input")
    form = trace.values.form(x)
    if not (isinstance(form, RmsStage) and form.stage == "squares") or given.keys() != {"input", "dim", "keepdim"}:
        return NotImplemented
    assert x is not None
    if given["dim"] not in (-1, x.ndim - 1) or not given["keepdim"]:
        return NotImplemented
    return trace.values.result_of(operation, replace(form, stage="mean"), torch.Size((*x.shape[:-1], 1)), x.dtype)


def rsqrt(trace: Trace, operation: Operation) -> Any:
    x, *others = operation.operands
    form = trace.values.form(x)
    if others or not (isinstance(form, RmsStage) and form.stage == "mean"):
        return NotImplemented
    return trace.values.result_of(operation, replace(form, stage="inverse root"), x.shape, x.dtype)


# These are asked by the patterns of products and sums. Each gives the form of the result, or None.


def plus_number(trace: Trace, x: Tensor, number: float) -> Form | None:
    form = trace.values.form(x)
    if isinstance(form, RmsStage) and form.stage == "mean":
        return replace(form, eps=form.eps + number)
    if number != 1 or x.ndim < 2:
        return None
    scale = form if isinstance(form, Repeated) else trace.tensor(x)
    return None if scale is None else OnePlus(scale)


def times_inverse_root(trace: Trace, x: Tensor, factor: Tensor) -> Normed | None:
    form = trace.values.form(factor)
    if not (isinstance(form, RmsStage) and form.stage == "inverse root") or x.shape[:-1] != factor.shape[:-1]:
        return None
    return Normed(form.source, "rms_norm", form.eps) if _source(trace, x) is form.source else None


def scaled(trace: Trace, operation: Operation, normed: Normed, x: Tensor, factor: Tensor) -> Normed | None:
    if normed.scale is not None or normed.shift is not None:
        return None
    if isinstance(form := trace.values.form(factor), OnePlus):
        scale = as_row_vectors(form.scale, x)
        return scale and replace(normed, scale=scale)
    if normed.weight is None and normed.bias is None and factor.ndim == 1:
        weight = trace.weight(operation, factor, x)
        return None if weight is None else replace(normed, weight=weight)
    return None


def scaled_by(trace: Trace, operation: Operation, normed: Normed, x: Tensor, scale: Tensor) -> Normed | None:
    """`x + x * scale`."""
    vectors = trace.row_vectors(operation, scale, x) if normed.scale is None and normed.shift is None else None
    return vectors and replace(normed, scale=vectors)


def shifted(trace: Trace, operation: Operation, normed: Normed, x: Tensor, addend: Tensor) -> Normed | None:
    if normed.shift is not None:
        return None
    if normed.bias is None and normed.scale is None and addend.ndim == 1:
        bias = trace.weight(operation, addend, x)
        return None if bias is None else replace(normed, bias=bias)
    shift = trace.row_vectors(operation, addend, x)
    return shift and replace(normed, shift=shift)


PATTERNS = (
    Pattern(layer_norm, [functional.layer_norm], starts=True),
    Pattern(rms_norm, [functional.rms_norm, torch.rms_norm], starts=True),
    Pattern(own_head_norm, [head_norm], starts=True),
    Pattern(adaln, [*kitchen_ops("adaln"), *_RMS_ADALN], starts=True),
    Pattern(square, [Tensor.pow, Tensor.__pow__, torch.pow, Tensor.square, torch.square], starts=True),
    Pattern(mean, [Tensor.mean, torch.mean]),
    Pattern(rsqrt, [Tensor.rsqrt, torch.rsqrt]),
)
