"""Helpers that need no ComfyUI."""

import sys
from unittest import mock

import pytest
import torch
from comfy_kitchen.backends.eager import w4a8_int8
from comfy_kitchen.tensor import AsymW4A8Int8Layout
from safetensors import safe_open
from safetensors.torch import save_file

from comfy_w6a8.nodes.quantize import main
from comfy_w6a8.ops.files.safetensors_io import read_header
from testbed import comfyui

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
needs_kitchen_oracle = pytest.mark.skipif(
    not hasattr(AsymW4A8Int8Layout, "bits"), reason="this comfy-kitchen has no 6-bit code to compare with"
)
needs_odd_widths = pytest.mark.skipif(
    5 not in getattr(w4a8_int8, "_SUPPORTED_BITS", ()), reason="this comfy-kitchen has no 5- or 3-bit code"
)


def needs_host():
    """Call at the top of a test module, before importing ComfyUI or the nodes."""
    if "comfy.sd" not in sys.modules:
        pytest.skip(comfyui.MISSING, allow_module_level=True)


def dynamic_vram_off():
    """To build a model in. Under dynamic VRAM, ComfyUI's layers have no weight until they are loaded."""
    return mock.patch("comfy.memory_management.aimdo_enabled", False)


def has_free_vram(gigabytes):
    return DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] >= gigabytes * 1e9


def toy_model(blocks=2, width=256, dtype=torch.bfloat16, prefix=""):
    """A model that no family row describes."""
    state = {"patch_in.weight": torch.randn(width, 64), "out.weight": torch.randn(64, width)}
    for i in range(blocks):
        state[f"blocks.{i}.up.weight"] = torch.randn(2 * width, width)
        state[f"blocks.{i}.up.bias"] = torch.randn(2 * width)
        state[f"blocks.{i}.down.weight"] = torch.randn(width, 2 * width)
        state[f"blocks.{i}.norm.weight"] = torch.randn(width)
    return {prefix + name: tensor.to(dtype) for name, tensor in state.items()}


def save(state, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(state, path, metadata)
    return path


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata() or {}


def zero_some_weights(path):
    """Damage that leaves every value finite: up to 50 KB at the start of the largest tensor."""
    spec, offset = max(read_header(path).tensors.values(), key=lambda place: place[0].nbytes)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(min(spec.nbytes, 50_000)))
    return path


def convert(*arguments):
    """Run the command line in this process and return its exit code."""
    return main([str(argument) for argument in arguments])
