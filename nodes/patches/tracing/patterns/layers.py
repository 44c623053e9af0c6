"""The pack's Linear layers, which take over the work before them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .....kernels import Fusion
from .....kernels.operands import DTYPES
from .....kernels.torch_ops import PLAIN
from .....kernels.types import HALVING
from ....layers.linear import W6A8Linear
from ....layers.shared_input import side_by_side
from ..forms import Activated, Normed, Product, RowVectors
from ..hints import Step
from ..launches import Input
from ..operations import Operation
from ..trace import Pattern, Trace
from ..values import Value


def _input(trace: Trace, x: Tensor) -> Input | None:
    form = trace.values.form(x)
    if isinstance(form, Normed) and form.source.dtype is x.dtype:
        if isinstance(form.source, Product):  # a kernel reads its input from memory
            form.source.step.want()
    elif not isinstance(form, Activated):
        return trace.tensor(x)
    trace.values.use(x)
    return form


def _input_under(trace: Trace, operation: Operation, x: Tensor, around: Fusion) -> Input | None:
    """`linear_input_act` names the work before a layer itself."""
    if around.act is None:
        return _input(trace, x)
    if around.act != "rms_norm":
        source = trace.source(x)
        trace.values.use(x)
        return None if source is None else Activated(around.act, (source,))
    source, weight = trace.tensor(x), trace.weight(operation, around.act_weight, x)
    if source is None or (weight is None and around.act_weight is not None):
        return None
    return Normed(source, around.act, around.eps, weight)


def linear(trace: Trace, operation: Operation) -> Any:
    layer, x, around = operation.args
    around = around or PLAIN
    width = layer.in_features * (2 if around.act in HALVING else 1)
    if x.dtype not in DTYPES or x.shape[-1:] != (width,) or x.requires_grad:
        return NotImplemented
    if around is not PLAIN and any(
        extra is not None for extra in (around.prefix, around.act_bias, around.scale, around.shift)
    ):
        return NotImplemented
    if (input := _input_under(trace, operation, x, around)) is None:
        return NotImplemented

    launches, name = trace.launches, trace.launches.names.get(layer)
    shape = torch.Size((*x.shape[:-1], layer.out_features))
    if name is None or around.residual is not None:
        gate = None if around.residual_scale is None else RowVectors(trace.values.real(around.residual_scale), ())
        return launches.run(Product(layer, input, shape, x.dtype, Step()), trace.values.real(around.residual), gate)

    step = trace.values.next_step(name)
    product = Product(layer, input, shape, x.dtype, step)
    launches.note_call(product)
    # Until a call has shown what becomes of the output, no other layer should count on running with this one.
    compute = partial(launches.output if step.is_known else launches.run, product)
    return trace.values.hand_out(Value(product, step), compute, shape, x.dtype, x.device)


def group(trace: Trace, operation: Operation) -> Any:
    """The layers of a `CombinedLinear`."""
    layers, x, fusion = operation.args
    if fusion.act is not None or (input := _input(trace, x)) is None:
        return NotImplemented
    return side_by_side(layers, *trace.launches.operands(input, x.shape[:-1]))


PATTERNS = (Pattern(linear, [W6A8Linear.multiply], starts=True), Pattern(group, [side_by_side]))
