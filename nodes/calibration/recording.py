"""Listen to the Linear layers of one loaded network, and add what they saw to a calibration file."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ...kernels.log import cause, warn_once
from ...ops.calibration import sensitivity, stats_file
from ...ops.calibration.coverage import quantized_layers
from ...ops.calibration.recorder import Recorder, sum_bytes
from ...ops.quantize import hessian
from ..host import compat
from ..host.progress import Stretch
from ..layers.likeness import first_rows
from ..patches.linear_input_act import called_as_modules
from .timestep_sweep import TimestepSweep, timesteps_of

DIFFUSION = "diffusion_model."  # the prefix of a MODEL's only network
_PROBES = 5


def _layers(network: nn.Module) -> dict[str, Any]:
    modules: dict[str, Any] = dict(network.named_modules())
    return {name: m for name, m in modules.items() if compat.is_linear(m) and hessian.block_width(m.in_features)}


def shapes_of(network: nn.Module) -> dict[str, tuple[int, int]]:
    return {name: (module.out_features, module.in_features) for name, module in _layers(network).items()}


def _quantized(network: nn.Module) -> dict[str, nn.Module]:
    return {name: network.get_submodule(name) for name in quantized_layers(shapes_of(network))}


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


@contextlib.contextmanager
def listening_to_all(patcher: Any, device: torch.device, kept_steps: int) -> Iterator[dict[str, Recorder]]:
    """As `listening`, for each network by its prefix.

    When sampling ends, a diffusion model's timestep is swept from its last `kept_steps` steps, unless that is 0.
    """
    networks, sweep = dict(compat.networks(patcher)), None
    with contextlib.ExitStack() as stack:
        recorders = {prefix: stack.enter_context(listening(network, device)) for prefix, network in networks.items()}
        if kept_steps and (network := networks.get(DIFFUSION)):
            stack.enter_context((sweep := TimestepSweep(network, _quantized(network), kept_steps)).watching())
        yield recorders
    try:
        if sweep:
            sweep.run(timesteps_of(patcher.get_model_object("model_sampling")), recorders[DIFFUSION].add)
    except Exception as error:  # the other layers have their rows, and the user may have a picture
        warn_once(f"modulation layers are not calibrated, because a step could not be run again ({cause(error)}).")


def sensitivities_of(
    network: nn.Module, recorder: Recorder, run: sensitivity.Run, progress: Stretch, unseen: float
) -> dict[str, float]:
    """What rounding each layer costs the output, for a budget to go by. The recording must have ended."""
    layers = _quantized(network)
    hessians = {name: total for name, total in recorder.sums.items() if recorder.rows[name] >= hessian.MIN_ROWS}
    with called_as_modules(layers.values()):
        return sensitivity.measure(layers, hessians, run, progress, unseen)


def add_to_file(
    path: Path,
    recorder: Recorder,
    network: nn.Module,
    probes: dict[str, Tensor],
    sensitivities: dict[str, float] | None = None,
) -> bool:
    """Whether the run was sound and had new rows, and so was added."""
    if not (rows := recorder.rows):
        warn_once(f"nothing was recorded for {path.name}: none of its layers ran, or the model is compiled.")
        return False
    if not torch.stack([recorder.sums[name].diagonal(dim1=1, dim2=2).max() for name in rows]).isfinite().all():
        warn_once(f"a run with NaN or infinite values, as in a black picture, was left out of {path.name}.")
        return False
    return stats_file.add_run(path, shapes_of(network), probes, recorder.sums, rows, recorder.hashes(), sensitivities)
