"""Leave the activation before a 6-bit layer to that layer's kernel, where the model does not offer it.

Flux and its kin write `linear2(cat(attention, gelu(mlp)))`, which is two passes over their largest
tensor. Here the activation returns a `Deferred`, so that the block's own code still runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import Fusion
from ...ops.tensor.deferred import Deferred


class DeferredActivation(nn.Module):
    """Takes the place of `stock`."""

    def __init__(self, stock: nn.Module, act: str) -> None:
        super().__init__()
        self.stock, self.fusion = stock, Fusion(act)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or type(x) is not Tensor or x.requires_grad:
            return self.stock(x)
        return Deferred.of(x, self.fusion)


def _act_of(module: nn.Module) -> str | None:
    kind = type(module)
    if kind is nn.GELU and module.approximate == "tanh":
        return "gelu_tanh"
    return "swiglu" if (kind.__module__, kind.__name__) == ("comfy.ldm.flux.layers", "SiLUActivation") else None


def _followers(parent: nn.Module) -> Iterator[tuple[str, str]]:
    """Names of a child and of the child that takes its result."""
    if isinstance(parent, nn.Sequential):
        yield from pairwise(parent._modules)
    elif "mlp_act" in parent._modules:
        yield "mlp_act", "linear2"


def defer_activations(model: nn.Module, absorbs: Callable[[object], bool]) -> None:
    """Defer those before a layer that `absorbs` them, and no others."""
    for parent in list(model.modules()):
        for name, follower in list(_followers(parent)):
            child: Any = parent._modules[name]
            stock = child.stock if isinstance(child, DeferredActivation) else child
            if act := _act_of(stock):
                wanted = absorbs(parent._modules.get(follower))
                setattr(parent, name, DeferredActivation(stock, act) if wanted else stock)
