"""Convert a state dict in memory."""

from __future__ import annotations

from torch import Tensor

from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source


def converted(state: dict[str, Tensor], options: Options | None = None) -> dict[str, Tensor]:
    """The state dict of the pack's file, labelled so that this host's stock loaders take it."""
    from comfy_w6a8.nodes.host import compat

    source = Source("random weights", {name: Entry.of(tensor) for name, tensor in state.items()})
    options = options or Options()
    return compat.relabel(dict(Conversion(source, make_plan(source, options), options).tensors()))
