"""One random model in each format that a user could run, made and loaded without leaving the GPU.

Every format quantizes the same layers: those that the pack's default plan picks.
"""

from __future__ import annotations

import importlib
import os
import sys
import types
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from comfy_w6a8.nodes.patch_switches import SWITCH
from comfy_w6a8.ops.formats import INT8, W5A8, W6A8, Entry, OwnFormat
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.sources import Source
from testbed import comfyui, stored_weights
from testbed.families import Family

State = dict[str, Tensor]

TITLES = {
    "bf16": "BF16",
    "fp8": "Stock FP8",
    "int8": "Stock INT8",
    "w6a8": "Stock W6A8",
    "gguf": "GGUF Q6_K",
    "unfused": "Pack, fusing off",
    "traced": "Pack, all traced",
    "pack": "Pack",
    "w5a8": "Pack W5A8",
}
OURS = ("unfused", "traced", "pack", "w5a8")


def find_gguf() -> Path | None:
    """ComfyUI-GGUF's folder, in whatever case ComfyUI-Manager spelled it."""
    host = comfyui.find()
    return next((p for p in host.glob("custom_nodes/*") if p.name.lower() == "comfyui-gguf"), None) if host else None


def _gguf_ops(folder: Path) -> Any:
    """Its layers alone. Its __init__ would import ComfyUI's whole node list."""
    package = sys.modules.setdefault("comfyui_gguf", types.ModuleType("comfyui_gguf"))
    package.__path__ = [str(folder)]
    return importlib.import_module("comfyui_gguf.ops")


def _encoded(weight: Tensor, chosen: OwnFormat) -> State:
    return chosen.encode(weight, Task("", Options().effort, weight.device)).tensors


def _in_five_bits(weight: Tensor, planned: OwnFormat) -> State:
    return _encoded(weight, W5A8(planned.group_size, planned.rotation) if isinstance(planned, W6A8) else planned)


class Contestants:
    """`load(name)` gives the ModelPatcher of a key of TITLES."""

    def __init__(self, family: Family, size: str, device: torch.device, gguf: Path | None) -> None:
        self.family, self.size, self.device, self.gguf = family, size, device, gguf
        self.dense = family.state(size, device)
        source = Source("random weights", {name: Entry.of(tensor) for name, tensor in self.dense.items()})
        self.formats = {layer.name: layer.format for layer in make_plan(source, Options()).layers if layer.format}

    def load(self, name: str) -> Any:
        loaders: dict[str, Callable[[], Any]] = {
            "bf16": lambda: self._stock(self.dense),
            "fp8": self._fp8,
            "int8": lambda: self._stock(self._with(lambda w, planned: _encoded(w, INT8(0, planned.rotation)))),
            "w6a8": lambda: self._stock(self._packed),
            "gguf": self._q6_k,
            "unfused": lambda: self._pack(self._packed, "fused_blocks"),
            "traced": lambda: self._pack(self._packed, "written_blocks"),
            "pack": lambda: self._pack(self._packed),
            "w5a8": lambda: self._pack(self._loadable(_in_five_bits)),
        }
        return loaders[name]()

    def _with(self, store: Callable[[Tensor, OwnFormat], State]) -> State:
        state = dict(self.dense)
        for layer, planned in self.formats.items():
            state |= {f"{layer}.{part}": tensor for part, tensor in store(state[f"{layer}.weight"], planned).items()}
        return state

    def _loadable(self, store: Callable[[Tensor, OwnFormat], State]) -> State:
        from comfy_w6a8.nodes.host import compat

        return compat.relabel(self._with(store))

    @cached_property
    def _packed(self) -> State:
        return self._loadable(_encoded)

    def _stock(self, state: State, **options: Any) -> Any:
        import comfy.supported_models

        # Left alone, ComfyUI would compute Wan and SDXL in FP16.
        described = getattr(comfy.supported_models, self.family.host_config)
        with mock.patch.object(described, "supported_inference_dtypes", [torch.bfloat16, torch.float32]), self.device:
            return self.family.load(state, self.size, dtype=torch.bfloat16, **options)

    def _fp8(self) -> Any:
        import comfy.model_management

        if self.device.type == "cuda" and not comfy.model_management.supports_fp8_compute(self.device):
            print("This card has no FP8 matmul, so ComfyUI casts the FP8 weights at every step.\n")
        return self._stock(self._with(lambda weight, planned: stored_weights.scaled_fp8(weight)))

    def _q6_k(self) -> Any:
        if self.gguf is None:
            raise FileNotFoundError("ComfyUI-GGUF is not under custom_nodes; name its folder with --gguf")
        ops = _gguf_ops(self.gguf)
        kind = ops.gguf.GGMLQuantizationType.Q6_K

        def store(weight: Tensor, planned: OwnFormat) -> State:
            if weight.shape[1] % stored_weights.Q6_K_WEIGHTS:
                return {}
            blocks = stored_weights.random_q6_k(weight)
            return {"weight": ops.GGMLTensor(blocks, tensor_type=kind, tensor_shape=weight.shape)}

        return self._stock(self._with(store), custom_operations=ops.GGMLOps())

    def _pack(self, state: State, switched_off: str = "") -> Any:
        """What the loader node does with a file's tensors."""
        from comfy_w6a8.nodes.loading import model_copy

        patcher = self._stock(state)
        with mock.patch.dict(os.environ, {SWITCH: f"{os.environ.get(SWITCH, '')},{switched_off}"}):
            model_copy.take_over(patcher)
        return patcher
