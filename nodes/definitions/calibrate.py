"""The node that records what a model's layers see while the user's own workflow runs.

The file is the only state. Each sampling and each text encoding is added to it when it ends, so a
reader never meets half a run, and a cancelled run leaves no trace.
"""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.ops
import folder_paths
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ... import kernels
from ...kernels.log import log, warn_once
from ...ops.calibration import hessian, stats_file
from ...ops.calibration.recorder import Recorder, sum_bytes
from ...ops.errors import W6A8Error
from ...ops.tensor import layout
from ..host import compat
from ..patches.linear_input_act import called_as_modules
from . import common

_KEY = "w6a8_calibrate"
_ENCODE = "encode_token_weights"  # every way of encoding a text goes through this method
_DIFFUSION = "diffusion_model"
_PROBES = 5


def _folder() -> Path:
    return Path(folder_paths.get_output_directory(), "calibration")


def _path(name: str, prefix: str) -> Path:
    """One file for each network, such as NAME.diffusion_model.safetensors and NAME.t5xxl.safetensors."""
    if not re.fullmatch(r'[^\\/:*?"<>|\x00-\x1f]{1,100}', name):
        problem = f"the calibration name {name[:40]!r} cannot be the start of a file name"
        raise W6A8Error(problem, 'Use 1 to 100 characters, and none of \\ / : * ? " < > |')
    return _folder() / f"{name}.{prefix.partition('.')[0]}.safetensors"


def _files() -> Iterator[tuple[str, str, Path]]:
    for path in sorted(_folder().glob("*.*.safetensors")):
        name, _, network = path.stem.rpartition(".")
        yield name, network, path


def recorded_files(name: str, patcher: Any) -> dict[str, Path]:
    """The files recorded under `name`, or under the name of one of them, by the prefix of their network."""
    name = next((stem for stem, _, path in _files() if name in (path.name, path.stem) and name != stem), name)
    paths = {prefix: path for prefix, _ in compat.networks(patcher) if (path := _path(name, prefix)).exists()}
    if not paths:
        kind = "CLIP" if patcher.is_clip else "MODEL"
        known = ", ".join(f"{stem} ({network})" for stem, network, _ in _files()) or "none"
        raise W6A8Error(
            f"nothing of this {kind} was recorded under the name {name!r}. Recordings there: {known}",
            "Run a workflow through Calibrate (W6A8) first, or correct the name",
            file=_folder(),
        )
    return paths


def fingerprint(name: str | None, clip: bool) -> str:
    """It changes when the statistics do. `name` is None where it comes over a link."""
    wanted = None if name is None else name.strip().casefold()
    return repr(
        [
            stats_file.CalibrationFile.at(path)
            for stem, network, path in _files()
            if (network != _DIFFUSION) == clip and wanted in (None, *map(str.casefold, (stem, path.stem, path.name)))
        ]
    )


def _layers(network: nn.Module) -> dict[str, Any]:
    modules: dict[str, Any] = dict(network.named_modules())
    return {name: m for name, m in modules.items() if compat.is_linear(m) and hessian.block_width(m.in_features)}


def _shapes(layers: dict[str, Any]) -> dict[str, tuple[int, int]]:
    return {name: (module.out_features, module.in_features) for name, module in layers.items()}


def _probes(layers: dict[str, Any]) -> dict[str, Tensor]:
    readable = [
        name
        for name, shape in _shapes(layers).items()
        if (weight := layers[name].weight) is not None and weight.is_floating_point() and weight.shape == shape
    ]  # other packs' GGUF layers hold bytes
    probes = {}
    for name in readable[len(readable) // (2 * _PROBES) :: len(readable) // _PROBES + 1]:
        weight = layers[name].weight.detach()
        if layout.is_packed(weight):  # an older comfy-kitchen cannot decode it
            weight = kernels.dequantize(layout.unwrap(weight).rows(slice(stats_file.PROBE_ROWS)))
        probes[name] = stats_file.probe(weight.dequantize() if isinstance(weight, QuantizedTensor) else weight)
    return probes


@contextlib.contextmanager
def _recording(path: Path, network: nn.Module, probes: dict[str, Tensor], device: torch.device) -> Iterator[None]:
    layers = _layers(network)
    recorder = Recorder({name: module.in_features for name, module in layers.items()}, device)
    with recorder.listening(layers), called_as_modules(layers.values()):
        yield
    if not (rows := recorder.rows):
        warn_once(f"nothing was recorded for {path.name}: none of its layers ran, or the model is compiled.")
        return
    finite = torch.stack([recorder.sums[name].diagonal(dim1=1, dim2=2).max() for name in rows]).isfinite().tolist()
    if not all(finite):
        warn_once(f"a run with NaN or infinite values, as in a black picture, was left out of {path.name}.")
        return
    try:
        stats_file.add_run(path, _shapes(layers), probes, recorder.sums, rows)
    except W6A8Error as error:  # the picture is made, and must not be lost over this
        log.error("W6A8: this run was not recorded: %s", error)
    else:
        log.info("W6A8: added %d layers of this run to %s.", len(rows), path)


def _sample(name: str, probes: dict[str, dict[str, Tensor]], executor: Any, *args: Any, **kwargs: Any) -> Any:
    patcher = executor.class_obj.model_patcher
    ((prefix, network),) = compat.networks(patcher)
    # The sums are made before the model loads, so that ComfyUI offloads as much more as they take.
    needed = sum(sum_bytes(module.in_features) for module in _layers(network).values())
    comfy.model_management.free_memory(needed, patcher.load_device)
    with _recording(_path(name, prefix), network, probes[prefix], patcher.load_device):
        return executor(*args, **kwargs)


def _encode(name: str, probes: dict[str, dict[str, Tensor]], model: Any, *args: Any, **kwargs: Any) -> Any:
    # Each layer runs about once, so its sum can go straight to RAM.
    with contextlib.ExitStack() as stack:
        for prefix, network in compat.networks(types.SimpleNamespace(model=model)):
            stack.enter_context(_recording(_path(name, prefix), network, probes[prefix], torch.device("cpu")))
        return getattr(type(model), _ENCODE)(model, *args, **kwargs)


class _Encode(partial[Any]):
    """Marks the pack's own patch of a text encoder."""

    __name__ = _ENCODE


def stop_recording(patcher: Any) -> None:
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    if isinstance(getattr(patcher.object_patches.get(_ENCODE), "__func__", None), _Encode):
        del patcher.object_patches[_ENCODE]


def record(subject: Any, name: str) -> Any:
    """A clone of a MODEL or CLIP that adds each of its runs to the statistics called `name`."""
    twin = subject.clone()
    patcher, probes = compat.patcher_of(twin), {}
    for prefix, network in compat.networks(patcher):
        layers, path = _layers(network), _path(name, prefix)
        probes[prefix] = _probes(layers)
        if path.exists():
            stats_file.Statistics(path).match(_shapes(layers), probes[prefix].get)
    if not probes:
        raise common.no_network()
    stop_recording(patcher)
    if patcher.is_clip:
        # As a method, it moves with the model when a later node rebuilds that.
        patcher.add_object_patch(_ENCODE, types.MethodType(_Encode(_encode, name, probes), patcher.model))
    else:
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, partial(_sample, name, probes))
    return twin


class W6A8Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        either = "Connect a model, a text encoder or both. They may be quantized already."
        return io.Schema(
            node_id="W6A8Calibrate",
            search_aliases=["gptq", "imatrix", "record activations"],
            display_name="Calibrate (W6A8)",
            category=common.CATEGORY,
            description="Records what the layers see while your own prompts run, and adds every run to a file in "
            "output/calibration. Give its name to a quantize node for less error at the same size.",
            inputs=[
                io.String.Input(
                    "name", default="my_model", tooltip="Runs with the same name add up. A new name starts afresh."
                ),
                io.Model.Input("model", optional=True, tooltip=either),
                io.Clip.Input("clip", optional=True, tooltip=either),
            ],
            outputs=[io.Model.Output(), io.Clip.Output()],
        )

    @classmethod
    def execute(cls, name: str = "my_model", model: Any = None, clip: Any = None) -> io.NodeOutput:
        common.require_input("Calibrate (W6A8)", model, clip)
        return io.NodeOutput(*(None if subject is None else record(subject, name.strip()) for subject in (model, clip)))
