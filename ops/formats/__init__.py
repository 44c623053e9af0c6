"""How ComfyUI stores a quantized layer. Each format is one file, and `known` lists them."""

from .base import Dense, Format, OwnFormat
from .entry import Entry, Spec
from .int8 import INT8
from .known import AUTO, BY_BITS, FORMATS, OWN_FORMATS, TARGETS, dense_weight, format_of, from_marker
from .marker import MARKER, WEIGHT_ONLY, marker_tensor, parse_marker, read_marker
from .w3a8 import W3A8
from .w4a8 import W4A8
from .w5a8 import W5A8
from .w6a8 import W6A8

__all__ = [
    "AUTO",
    "BY_BITS",
    "FORMATS",
    "INT8",
    "MARKER",
    "OWN_FORMATS",
    "TARGETS",
    "W3A8",
    "W4A8",
    "W5A8",
    "W6A8",
    "WEIGHT_ONLY",
    "Dense",
    "Entry",
    "Format",
    "OwnFormat",
    "Spec",
    "dense_weight",
    "format_of",
    "from_marker",
    "marker_tensor",
    "parse_marker",
    "read_marker",
]  # fmt: skip
