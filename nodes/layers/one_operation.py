"""Show a function of the pack to a traced block as one operation, by torch's own protocol."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def as_one_operation(function: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, where x is its main input. The trace does not look at what it does inside."""
    if torch.compiler.is_compiling() or not has_torch_function_unary(x):
        return function(*args, **kwargs)
    return handle_torch_function(function, (x,), *args, **kwargs)
