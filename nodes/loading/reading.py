"""How the loaders read a file: mapped as it is, from the cache, or quantized on the way."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import comfy.model_management
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ...kernels.log import cause
from ...ops.convert.load_cache import LoadCache, NotCachedError
from ...ops.convert.pipeline import Conversion, Progress
from ...ops.planning import loader_auto
from ...ops.planning.options import Options
from ...ops.reports import card_report, report
from ...ops.sizes import human_size
from ...ops.sources import Source, guards, open_source, shards
from ..host import compat, notices
from ..host.progress import Stretch
from ..layers.kinds import with_loadable_banks
from ..layers.warm_up import start_compiling
from . import conversions
from .model_origin import Origin
from .shared_budget import SharedBudget

_MOSTLY = 0.8  # of its bytes. A file with less that can be mapped goes through the cache


class Read(NamedTuple):
    path: Path
    state: dict[str, Tensor]
    origin: Origin
    families: list[str]
    report: report.Report  # only to be shown
    lines: list[str]  # for the node
    is_left_in_8_bits: bool  # by `auto`: all of it, or a checkpoint's text encoder


class Job(NamedTuple):
    """A file that is planned, and not yet read."""

    conversion: Conversion
    choice: loader_auto.Choice | None  # None where the user chose the formats
    asked: Conversion | None = None  # where it has statistics now: as it was without, which is its key in the cache

    @property
    def nbytes(self) -> int:
        return sum(entry.spec.nbytes for entry in self.conversion.source.tensors.values())


def model_files(folder: str) -> list[str]:
    """ComfyUI's own list, with GGUF files too, and one name for each sharded model."""
    names = {
        name
        for place in folder_paths.get_folder_paths(folder)
        for name in folder_paths.recursive_search(place, excluded_dir_names=[".git"])[0]
    }
    others = [name for name in folder_paths.get_filename_list(folder) if not shards.is_model(name)]
    return sorted([*shards.models_among(names), *others])


def open_model(folder: str, name: str, options: Options) -> Source:
    return open_source(Path(folder_paths.get_full_path_or_raise(folder, name)), target=options.format)


def _mapped_state(conversion: Conversion) -> dict[str, Tensor]:
    """What lies unchanged in a safetensors file is mapped, so that dynamic VRAM streams it from the disk."""
    conversion.require_sound_source()
    entries = conversion.plan.inputs(conversion.source)
    paths = {entry.place[0] for entry in entries.values() if entry.place}
    files = {path: comfy.utils.load_torch_file(str(path)) for path in paths}
    state = {name: files[one.place[0]][one.place[1]] if one.place else one.read() for name, one in entries.items()}
    conversion.source.require_unchanged()
    return state


def _can_be_mapped(conversion: Conversion) -> bool:
    entries = conversion.plan.inputs(conversion.source).values()
    mapped = sum(entry.spec.nbytes for entry in entries if entry.place)
    return not conversion.plan.conversions() and mapped >= _MOSTLY * sum(entry.spec.nbytes for entry in entries)


def _usual_cache_folder() -> Path:
    """Beside the folder of diffusion models, wherever the user has put that."""
    folders = map(Path, folder_paths.get_folder_paths("diffusion_models"))
    first = min(folders, key=lambda folder: folder.name == "unet")  # which is only its old name
    return first.resolve().parent / "w6a8_cache"


def _opened(path: Path, cache: LoadCache, how: str) -> tuple[dict[str, Tensor], str]:
    try:
        state, used = comfy.utils.load_torch_file(str(path)), cache.used()
    except Exception as error:  # each of ComfyUI's readers has its own
        raise NotCachedError(f"{path} cannot be opened ({cause(error)}).") from None
    sizes = f"which holds {human_size(used)} of at most {human_size(cache.limit)}"
    return guards.lifted(state), f"{how} the cache in {cache.folder}, {sizes}."


def _state(job: Job, cache_limit: int | None) -> tuple[dict[str, Tensor], str]:
    """With a line about the cache."""
    conversion = job.conversion
    if _can_be_mapped(conversion):
        return _mapped_state(conversion), ""
    try:
        if cache := LoadCache.as_set(_usual_cache_folder(), cache_limit):
            if not job.asked and (path := cache.find(conversion)):
                return _opened(path, cache, "Read from")
            return _opened(cache.store(conversion, job.asked), cache, "Written to")
    except NotCachedError as reason:
        notices.warn(f"{Path(conversion.source.name).name} is not cached, because {reason}")
    return dict(conversion.tensors()), ""


def plan(source: Source, options: Options, choice: loader_auto.Choice | None, dtype: torch.dtype) -> Job:
    """Its kernels, for inputs of `dtype`, are compiled from now on, beside the reading."""
    conversion = conversions.start_conversion(source, choice.options if choice else options)
    formats = conversion.plan.formats(source)
    shapes = {planned.name: planned.shape for planned in conversion.plan.layers}
    own = [(held, shapes[layer][-2], shapes[layer][-1], dtype) for layer, held in formats.items() if held.is_own]
    start_compiling(options.work_device(), own)
    return Job(conversion, choice)


def plan_encoders(sources: list[Source], options: Options) -> list[Job]:
    """They share the budget. All are planned first, so that a bad one is refused before any work."""
    by_size = dict(sorted(enumerate(sources), key=lambda pair: sum(e.spec.nbytes for e in pair[1].tensors.values())))
    named = {str(index): source for index, source in by_size.items()}
    shared = None if options.budget is None else SharedBudget(None, named, options, options.budget)
    jobs = {}
    for index, source in by_size.items():  # the largest comes last, and gets what the others leave
        own = replace(options, budget=shared.share(str(index)) if shared else None)
        jobs[index] = plan(source, own, loader_auto.for_encoder(source, own), torch.float32)
        if shared:
            shared.left -= jobs[index].conversion.plan.file_size(source)
    return [jobs[index] for index in range(len(sources))]


def _with_progress(job: Job, progress: Progress) -> Job:
    planned = job.conversion
    return job._replace(conversion=Conversion(planned.source, planned.plan, planned.options, progress))


def read(job: Job, cache_limit: int | None = None, progress: Progress | None = None) -> Read:
    """`cache_limit` is None for that of the cache's setting, and 0 for no cache."""
    job = _with_progress(job, progress) if progress else job
    state, about_cache = _state(job, cache_limit)
    if job.conversion.plan.conversions():  # dynamic VRAM cannot use what torch keeps of the quantizer's memory
        comfy.model_management.soft_empty_cache()
    return _described(job, state, about_cache)


def from_cache(job: Job, cache_limit: int | None) -> Read | None:
    """None where it would have to be quantized. If the cache is at fault, `read` says so."""
    job = _with_progress(job, Stretch.hidden())
    with contextlib.suppress(NotCachedError):
        if (cache := LoadCache.as_set(_usual_cache_folder(), cache_limit)) and (path := cache.find(job.conversion)):
            return _described(job, *_opened(path, cache, "Read from"))
    return None


def _described(job: Job, state: dict[str, Tensor], about_cache: str) -> Read:
    conversion = job.conversion
    result = conversions.finish(conversion)
    why = card_report.about_choice(job.choice) if job.choice else ""
    return Read(
        Path(conversion.source.name),
        compat.relabel(with_loadable_banks(state)),
        conversions.origin_after(conversion),
        conversion.plan.families,
        result,
        [line for line in (report.summary(result), why, about_cache) if line],
        any(conversion.source.tensors[f"{layer}.weight"].as_stored for layer in conversion.options.untouched),
    )
