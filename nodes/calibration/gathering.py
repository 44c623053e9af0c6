"""Run a MODEL or a CLIP on the pack's inputs, and write what its layers saw to files that last while they are used."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import comfy.model_management
import folder_paths
import torch

from ...ops.calibration.coverage import coverage, wanted_layers
from ...ops.calibration.recorder import Recorder, sum_bytes
from ...ops.quantize.hessian import MIN_ROWS, add_white_noise
from ..host import compat
from ..host.progress import Stretch
from . import recording
from .prompt_runs import PromptRuns

_AMPLE_ROWS = 2 * MIN_ROWS
_KEPT_STEPS = 64  # for the sweep of the timestep, which then meets the prompts of several pictures
_CARD_SHARE = 0.3  # the most that the sums may take. Beyond it they are held in RAM, which is slower


class Gathered(NamedTuple):
    files: dict[str, Path]  # those in which some layer has enough rows, by the prefix of their network
    prompts: int


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    (parent := Path(folder_paths.get_temp_directory())).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def _device_for_sums(patcher: Any, nbytes: int) -> torch.device:
    fits = nbytes <= _CARD_SHARE * comfy.model_management.get_total_memory(patcher.load_device)
    return patcher.load_device if fits else torch.device("cpu")


def gather(subject: Any, runs: PromptRuns, folder: Path, progress: Stretch, for_budget: bool = False) -> Gathered:
    """`for_budget` also measures what each layer costs the output."""
    running, measuring = progress.split(1, for_budget)
    patcher = compat.patcher_of(subject)
    networks = dict(compat.networks(patcher))
    shapes = {prefix: recording.shapes_of(network) for prefix, network in networks.items()}
    probes = {prefix: recording.probes_of(network) for prefix, network in networks.items()}
    device = _device_for_sums(patcher, sum(sum_bytes(k) for layers in shapes.values() for _, k in layers.values()))

    def has_enough(recorders: dict[str, Recorder]) -> bool:
        rows = {prefix: recorder.distinct_rows() for prefix, recorder in recorders.items()}
        counts = (rows[prefix][layer] for prefix in rows for layer in wanted_layers(shapes[prefix]))
        return not any(0 < count < _AMPLE_ROWS for count in counts)

    with recording.listening_to_all(patcher, device, _KEPT_STEPS) as recorders:
        prompts = runs.record(subject, lambda: has_enough(recorders), running)

    useful = [prefix for prefix in networks if coverage(shapes[prefix], recorders[prefix].rows, 1).enough]
    files, run = {}, runs.short_run(subject) if for_budget else None
    for prefix, stretch in zip(useful, measuring.split(*(len(shapes[prefix]) for prefix in useful)), strict=True):
        path, network, recorder = folder / f"{runs.noun}s.{prefix}safetensors", networks[prefix], recorders[prefix]
        for total in recorder.sums.values():
            add_white_noise(total, runs.unseen)
        costs = recording.sensitivities_of(network, recorder, run, stretch, runs.unseen) if run else None
        if recording.add_to_file(path, recorder, network, probes[prefix], costs):
            files[prefix] = path
    compat.unload(patcher)
    progress.finish()
    return Gathered(files, prompts)
