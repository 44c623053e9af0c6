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
from typing import Any, NamedTuple

import folder_paths
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from ...kernels.log import log
from ...ops.calibration import stats_file
from ...ops.calibration.coverage import coverage
from ...ops.errors import W6A8Error
from ...ops.layer_kinds import needs_calibration
from ...ops.quantize.hessian import MIN_ROWS
from ..calibration.recording import DIFFUSION, add_to_file, listening_to_all, probes_of, shapes_of
from ..host import compat, notices
from ..loading import conversions
from . import common

_KEY = "w6a8_calibrate"
_ENCODE = "encode_token_weights"  # every way of encoding a text goes through this method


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
            if (f"{network}." != DIFFUSION) == clip
            and wanted in (None, *map(str.casefold, (stem, path.stem, path.name)))
        ]
    )


class _Recording(NamedTuple):
    name: str
    probes: dict[str, dict[str, Tensor]]  # by the prefix of each network
    node_id: str | None


def _progress(name: str, patcher: Any) -> list[str]:
    """A line for each network, on how far its recording has come."""
    lines = []
    for prefix, _ in compat.networks(patcher):
        state = "nothing is recorded yet. Each run from now on adds to it"
        if (path := _path(name, prefix)).exists():
            recorded = stats_file.Statistics(path)
            state = str(coverage(recorded.shapes, recorded.rows, recorded.runs))
        lines.append(f"{path.stem}: {state}.")
    return lines


def _show_progress(job: _Recording, patcher: Any, grew: bool) -> None:
    """The node itself ran before the sampler, and is cached from then on, so the page is sent a new result for it."""
    lines = _progress(job.name, patcher)
    if not grew:
        lines.append("The last run added no new rows.")
    log.info("W6A8: %s", " ".join(lines))
    if (server := notices.server_with_page()) and job.node_id is not None:
        place = {"node": job.node_id, "display_node": job.node_id, "prompt_id": server.last_prompt_id}
        server.send_sync("executed", place | {"output": {"text": lines}}, server.client_id)


def _lacks_sweep(job: _Recording) -> bool:
    """Modulation layers get all that they need in one run."""
    with contextlib.suppress(W6A8Error):  # there is no file yet, or `add_to_file` says what is wrong with it
        recorded = stats_file.Statistics(_path(job.name, DIFFUSION))
        return not any(rows >= MIN_ROWS for layer, rows in recorded.rows.items() if not needs_calibration(layer))
    return True


@contextlib.contextmanager
def _recording(job: _Recording, patcher: Any, device: torch.device) -> Iterator[None]:
    networks = dict(compat.networks(patcher))
    with listening_to_all(patcher, device, kept_steps=int(DIFFUSION in networks and _lacks_sweep(job))) as recorders:
        yield
    try:
        added = [
            add_to_file(_path(job.name, prefix), recorder, networks[prefix], job.probes[prefix])
            for prefix, recorder in recorders.items()
        ]
        _show_progress(job, patcher, grew=any(added))
    except W6A8Error as error:  # the picture is made, and must not be lost over this
        notices.warn(f"this run was not recorded: {error}")


def _sample(job: _Recording, executor: Any, *args: Any, **kwargs: Any) -> Any:
    patcher = executor.class_obj.model_patcher
    with _recording(job, patcher, patcher.load_device):
        return executor(*args, **kwargs)


def _encode(job: _Recording, model: Any, *args: Any, **kwargs: Any) -> Any:
    # Each layer runs about once, so its sum can go straight to RAM.
    with _recording(job, types.SimpleNamespace(model=model), torch.device("cpu")):
        return getattr(type(model), _ENCODE)(model, *args, **kwargs)


class _Encode(partial[Any]):
    """Marks the pack's own patch of a text encoder."""

    __name__ = _ENCODE
    key = _KEY


def unrecorded(subject: Any) -> Any:
    """A clone of a MODEL or CLIP whose runs go into no calibration."""
    patcher = compat.patcher_of(twin := subject.clone())
    patcher.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, _KEY)
    if isinstance(getattr(patcher.object_patches.get(_ENCODE), "__func__", None), _Encode):
        del patcher.object_patches[_ENCODE]
    return twin


def record(subject: Any, name: str, node_id: str | None = None) -> Any:
    """A clone of a MODEL or CLIP that adds each of its runs to the statistics called `name`."""
    twin = unrecorded(subject)
    patcher, probes = compat.patcher_of(twin), {}
    for prefix, network in compat.networks(patcher):
        path, probes[prefix] = _path(name, prefix), probes_of(network)
        if path.exists():
            stats_file.Statistics(path).match(shapes_of(network), probes[prefix].get)
    if not probes:
        raise conversions.no_network()
    job = _Recording(name, probes, node_id)
    if patcher.is_clip:
        # As a method, it moves with the model when a later node rebuilds that.
        patcher.add_object_patch(_ENCODE, types.MethodType(_Encode(_encode, job), patcher.model))
    else:
        patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, partial(_sample, job))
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
            description="Records what the layers see while your own prompts run, and adds what is new to a file in "
            "output/calibration. Give its name to a quantize node for less error at the same size.",
            inputs=[
                io.String.Input(
                    "name", default="my_model", tooltip="Runs with the same name add up. A new name starts afresh."
                ),
                io.Model.Input("model", optional=True, tooltip=either),
                io.Clip.Input("clip", optional=True, tooltip=either),
            ],
            outputs=[io.Model.Output(), io.Clip.Output()],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    @notices.shown
    def execute(cls, name: str = "my_model", model: Any = None, clip: Any = None) -> io.NodeOutput:
        common.require_input("Calibrate (W6A8)", model, clip)
        name, node_id = name.strip(), cls.hidden.unique_id if cls.hidden else None
        results = [None if subject is None else record(subject, name, node_id) for subject in (model, clip)]
        lines = [
            line for result in results if result is not None for line in _progress(name, compat.patcher_of(result))
        ]
        return io.NodeOutput(*results, ui={"text": lines})
