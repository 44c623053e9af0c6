"""The 6-bit layout, its quantizer and the conversion pipeline. Nothing here needs ComfyUI."""

from .errors import W6A8Error
from .tensor.layout import W6A8Layout, quantize_weight

__all__ = ["W6A8Error", "W6A8Layout", "quantize_weight"]
