"""Check the kernels for text generation when it begins.

It runs in another dtype than encoding does, and most encoders that could generate never will. Its first act is to make
the cache of keys and values, in that dtype and outside the blocks that newer hosts record.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from comfy.text_encoders import llama
from torch import nn

from ..host.warm_up import warm_up_generation


def _init_kv_cache(self: Any, *args: Any, **kwargs: Any) -> Any:
    given = {type(argument): argument for argument in (*args, *kwargs.values())}  # each class names them its own way
    if torch.device in given and torch.dtype in given:
        warm_up_generation(self, given[torch.device], given[torch.dtype])
    return type(self).init_kv_cache(self, *args, **kwargs)


def warm_up_when_generating(model: nn.Module) -> None:
    """On the outermost generator only, which holds the head too."""
    if isinstance(model, (llama.BaseGenerate, llama.Llama2_)):
        vars(model).setdefault("init_kv_cache", types.MethodType(_init_kv_cache, model))
        return
    for child in model.children():
        warm_up_when_generating(child)
