"""Tensor maths for packed weights: one signature per operation, one module per backend."""

from .dispatch import calls, fit_groups, use_backend
from .torch_ops import dequantize, head_norm, linear
from .types import Fusion, Packed

__all__ = ["Fusion", "Packed", "calls", "dequantize", "fit_groups", "head_norm", "linear", "use_backend"]
