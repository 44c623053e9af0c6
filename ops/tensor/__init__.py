"""Packed weights and changes of weights, as tensors."""

from . import aten_ops

__all__ = ["aten_ops"]  # importing it registers torch's operations for the layouts
