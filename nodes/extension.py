"""The nodes and routes that ComfyUI gets."""

from __future__ import annotations

import sys

from comfy_api.latest import ComfyExtension, io

from .definitions import routes
from .definitions.apply import W6A8Apply
from .definitions.benchmark import W6A8Benchmark
from .definitions.calibrate import W6A8Calibrate
from .definitions.compare import W6A8Compare
from .definitions.inspection import W6A8Inspect
from .definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader, W6A8TextEncoderLoader
from .definitions.lora_loader import W6A8LoraLoader
from .definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from .definitions.save import W6A8Save
from .definitions.vae_loader import W6A8VAELoader

NODES: list[type[io.ComfyNode]] = [
    W6A8ModelLoader,
    W6A8TextEncoderLoader,
    W6A8CheckpointLoader,
    W6A8VAELoader,
    W6A8QuantizeModel,
    W6A8QuantizeTextEncoder,
    W6A8Apply,
    W6A8Save,
    W6A8LoraLoader,
    W6A8Calibrate,
    W6A8Inspect,
    W6A8Compare,
    W6A8Benchmark,
]


class W6A8Extension(ComfyExtension):
    async def on_load(self) -> None:
        # A script can load ComfyUI's nodes without its server.
        if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
            routes.add_to(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES
