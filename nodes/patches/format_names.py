"""Let a ComfyUI that checks a layer's packed width load the formats that it does not know.

From 0.38 on it has a table of widths. That gets a row under a name which no file has, so stock loaders open no more
and no less than before. Earlier versions take any width under the name of their 4-bit format.
"""

from __future__ import annotations

import comfy.ops
import comfy.quant_ops

from ...ops.formats import FORMATS
from ..host import compat
from ..patch_switches import is_on


def install() -> None:
    """Before the pack reads or quantizes a model."""
    known, widths = comfy.quant_ops.QUANT_ALGOS, getattr(comfy.ops, "_GROUPED_INT8_FORMATS", None)
    if widths is None or not is_on("format_names"):
        return
    for kind in FORMATS.values():
        if kind.stand_in and kind.name not in known:
            name = compat.private_name(kind.name)
            known[name], widths[name] = known[kind.stand_in], kind.bits
