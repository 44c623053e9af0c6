"""Two layers with an activation between them, on all tokens or on slices of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import Fusion
from ...kernels.types import ceil_div, spans
from ..host import compat
from .linear import W6A8Linear
from .shared_input import joined, linear, linears

_SLICED_FROM = 256 << 20  # bytes of working memory


def up_and_down(ups: Sequence[Any], down: Any, x: Tensor, before: Fusion, after: Fusion) -> Tensor:
    """A gated activation may have one `up` for each half."""
    if type(down) is W6A8Linear:
        return linear(down, joined(ups, x, before), after)
    hidden = linears(ups, x, before)
    if len(hidden) > 1:  # in place, or a dense layer would need twice the memory that it does in ComfyUI's block
        hidden, after = [nn.functional.silu(hidden[0], inplace=True).mul_(hidden[1])], after._replace(act=None)
    return linear(down, hidden.pop(), after)


def token_slices(rows: int, itemsize: int, ups: Sequence[Any]) -> list[slice]:
    """Such that a feed-forward part needs no more memory than attention's q, k and v did."""
    needed = rows * sum(up.out_features for up in ups) * (itemsize + 1)  # with the INT8 copy that the next layer makes
    count = ceil_div(needed, max(3 * rows * ups[0].in_features * itemsize, _SLICED_FROM))
    return [slice(0, rows)] if count < 2 else list(spans(rows, ceil_div(rows, 256 * count) * 256))


def _with_index(fusion: Fusion, x: Tensor) -> Fusion:
    """A slice of the rows no longer shares the vectors evenly."""
    given = {name: v for name in ("scale", "shift", "residual_scale") if (v := getattr(fusion, name)) is not None}
    if fusion.vector_index is not None or all(v.numel() == v.shape[-1] for v in given.values()):
        return fusion
    tables = {
        name: (v.expand(len(x), -1, -1) if v.dim() == x.dim() == 3 else v).reshape(-1, v.shape[-1])
        for name, v in given.items()
    }
    rows, count = x.numel() // x.shape[-1], math.lcm(*map(len, tables.values()))
    tables = {name: t if len(t) == count else t.repeat_interleave(count // len(t), 0) for name, t in tables.items()}
    index = torch.arange(rows, dtype=torch.int32, device=x.device) // (rows // count)
    return fusion._replace(vector_index=index, **tables)


def _on(fusion: Fusion, span: slice) -> Fusion:
    return fusion if fusion.vector_index is None else fusion._replace(vector_index=fusion.vector_index[span])


def feed_forward_in_slices(
    ups: Sequence[Any], down: Any, x: Tensor, before: Fusion, after: Fusion, slices: Sequence[slice]
) -> Tensor:
    """What `up_and_down` gives, as it works row by row."""
    before, after, rows = _with_index(before, x), _with_index(after, x), x.reshape(-1, x.shape[-1])
    if after.residual is None:
        result = x.new_empty(*x.shape[:-1], down.out_features)
    else:
        result = after.residual if after.in_place else after.residual.clone(memory_format=torch.contiguous_format)

    for span in slices:
        part = result.view(len(rows), -1)[span]
        around = _on(after if after.residual is None else after._replace(residual=part, in_place=True), span)
        with compat.repeatable_casts((*ups, down)):
            output = up_and_down(ups, down, rows[span], _on(before, span), around)
        if after.residual is None:
            part.copy_(output)
    return result
