"""Check the kernels for text generation when it begins.

It runs in another dtype than encoding does, and most encoders that could generate never will. Its first act is to make
the cache of keys and values, in that dtype and outside the blocks that newer ComfyUIs record.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from comfy.text_encoders import llama
from torch import nn

from ..layers.warm_up import warm_up_generation


class _WarmsUp(nn.Module):
    def init_kv_cache(self, *args: Any, **kwargs: Any) -> Any:
        given = {type(argument): argument for argument in (*args, *kwargs.values())}  # their names differ by class
        if torch.device in given and torch.dtype in given:
            warm_up_generation(self, given[torch.device], given[torch.dtype])
        return super().init_kv_cache(*args, **kwargs)  # type: ignore[misc]


@cache
def _warming_class(stock: type) -> type:
    if issubclass(stock, _WarmsUp):
        return stock
    return type(stock.__name__, (_WarmsUp, stock), {"__module__": stock.__module__})


def warm_up_when_generating(model: nn.Module) -> None:
    """On the outermost generator only, which holds the head too."""
    if isinstance(model, (llama.BaseGenerate, llama.Llama2_)):
        stock: type = type(model)
        model.__class__ = _warming_class(stock)
        return
    for child in model.children():
        warm_up_when_generating(child)
