"""The list of nodes that ComfyUI gets."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .apply import W6A8Apply
from .calibrate import W6A8Calibrate
from .compare import W6A8Compare
from .inspection import W6A8Inspect
from .loaders import W6A8CheckpointLoader, W6A8ModelLoader, W6A8TextEncoderLoader
from .lora_loader import W6A8LoraLoader
from .quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from .save import W6A8Save

NODES: list[type[io.ComfyNode]] = [
    W6A8ModelLoader,
    W6A8TextEncoderLoader,
    W6A8CheckpointLoader,
    W6A8QuantizeModel,
    W6A8QuantizeTextEncoder,
    W6A8Apply,
    W6A8Save,
    W6A8LoraLoader,
    W6A8Calibrate,
    W6A8Inspect,
    W6A8Compare,
]


class W6A8Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES
