"""Packed weights and changes of weights, as tensors."""

from . import aten_ops as aten_ops
