"""Listen to the Linear layers of one loaded network, and add what they saw to a calibration file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ...kernels.log import warn_once
from ...ops.calibration import stats_file
from ...ops.calibration.recorder import Recorder, sum_bytes
from ...ops.quantize import hessian
from ..host import compat
from ..layers.likeness import first_rows
from ..patches.linear_input_act import called_as_modules

_PROBES = 5


def _layers(network: nn.Module) -> dict[str, Any]:
    modules: dict[str, Any] = dict(network.named_modules())
    return {name: m for name, m in modules.items() if compat.is_linear(m) and hessian.block_width(m.in_features)}


def shapes_of(network: nn.Module) -> dict[str, tuple[int, int]]:
    return {name: (module.out_features, module.in_features) for name, module in _layers(network).items()}


def probes_of(network: nn.Module) -> dict[str, Tensor]:
    layers = _layers(network)
    readable = [
        name
        for name, shape in shapes_of(network).items()
        if (weight := layers[name].weight) is not None and weight.is_floating_point() and weight.shape == shape
    ]  # other packs' GGUF layers hold bytes
    chosen = readable[len(readable) // (2 * _PROBES) :: len(readable) // _PROBES + 1]
    return {name: stats_file.probe(first_rows(layers[name], stats_file.PROBE_ROWS)) for name in chosen}


@contextlib.contextmanager
def listening(network: nn.Module, device: torch.device) -> Iterator[Recorder]:
    """For sums on a GPU, enter this before the model loads, so that ComfyUI offloads as much more as they take."""
    layers = _layers(network)
    if device.type != "cpu":
        comfy.model_management.free_memory(sum(sum_bytes(module.in_features) for module in layers.values()), device)
    recorder = Recorder({name: module.in_features for name, module in layers.items()}, device)
    with recorder.listening(layers), called_as_modules(layers.values()):
        yield recorder


def add_to_file(path: Path, recorder: Recorder, network: nn.Module, probes: dict[str, Tensor]) -> bool:
    """Whether the run was sound and had new rows, and so was added."""
    if not (rows := recorder.rows):
        warn_once(f"nothing was recorded for {path.name}: none of its layers ran, or the model is compiled.")
        return False
    if not torch.stack([recorder.sums[name].diagonal(dim1=1, dim2=2).max() for name in rows]).isfinite().all():
        warn_once(f"a run with NaN or infinite values, as in a black picture, was left out of {path.name}.")
        return False
    return stats_file.add_run(path, shapes_of(network), probes, recorder.sums, rows, recorder.hashes())
