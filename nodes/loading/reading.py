"""How the loaders read a file: mapped as it is, from the cache, or quantized on the way."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import comfy.utils
import folder_paths
from torch import Tensor

from ...kernels.log import cause
from ...ops.convert import load_cache
from ...ops.convert.pipeline import Conversion
from ...ops.formats import MARKER
from ...ops.planning.options import Options
from ...ops.reports import report
from ...ops.sources import Source, guards, open_source, shards
from ..host import compat, notices
from ..host.model_origin import Origin
from ..layers.kinds import with_loadable_banks
from . import conversions
from .shared_budget import SharedBudget


class Read(NamedTuple):
    path: Path
    state: dict[str, Tensor]
    origin: Origin
    families: list[str]
    report: report.Report  # only to be shown
    remark: str = ""  # about the cache and the source

    @property
    def line(self) -> str:
        return ". ".join(filter(None, (report.summary(self.report), self.remark)))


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


def mapped_state(source: Source) -> dict[str, Tensor]:
    """The file mapped, so that dynamic VRAM streams it from the disk, with its markers as the pack has read them."""
    state = comfy.utils.load_torch_file(str(source.files[0]))
    state |= {name: entry.read() for name, entry in source.tensors.items() if name.endswith(f".{MARKER}")}
    source.require_unchanged()
    return state


def _cached_state(conversion: Conversion, limit: int) -> tuple[dict[str, Tensor], str]:
    found = load_cache.find(conversion)
    path = found or load_cache.store(conversion, limit)
    try:
        state = comfy.utils.load_torch_file(str(path))
    except Exception as error:  # each of ComfyUI's readers has its own
        raise load_cache.NotCachedError(f"{path} cannot be opened ({cause(error)}).") from None
    return state, "Read from the cache" if found else f"Cached in {load_cache.folder()}"


def _state(conversion: Conversion, cache_limit: int) -> tuple[dict[str, Tensor], str]:
    """With a remark about the cache."""
    source, converts = conversion.source, bool(conversion.plan.conversions())
    if source.native and not converts:
        conversion.require_sound_source()
        return mapped_state(source), ""
    if cache_limit and converts:
        try:
            return _cached_state(conversion, cache_limit)
        except load_cache.NotCachedError as reason:
            notices.warn(f"{Path(source.name).name} is not cached, because {reason}")
    return dict(conversion.tensors()), ""


def _finish(conversion: Conversion, cache_limit: int) -> Read:
    state, remark = _state(conversion, cache_limit)
    source, plan = conversion.source, conversion.plan
    if any(source.tensors[name].origin == "INT8 convrot" for name in plan.conversions()):
        remark = ". ".join(filter(None, (remark, "Set format to int8 to load it as it is")))
    state, origin = compat.relabel(with_loadable_banks(guards.lifted(state))), conversions.origin_after(conversion)
    return Read(Path(source.name), state, origin, plan.families, conversions.finish(conversion), remark)


def read(source: Source, options: Options, cache_limit: int = 0) -> Read:
    return _finish(conversions.start_conversion(source, options), cache_limit)


def read_all(sources: list[Source], options: Options, cache_limit: int = 0) -> list[Read]:
    """Files that share the budget. All are planned first, so that a bad one is refused before any work."""
    by_size = dict(sorted(enumerate(sources), key=lambda pair: sum(e.spec.nbytes for e in pair[1].tensors.values())))
    named = {str(index): source for index, source in by_size.items()}
    shared = None if options.budget is None else SharedBudget(None, named, options, options.budget)
    started = {}
    for index, source in by_size.items():  # the largest comes last, and gets what the others leave
        own = replace(options, budget=shared.share(str(index)) if shared else None)
        started[index] = conversions.start_conversion(source, own)
        if shared:
            shared.left -= started[index].plan.file_size(source)
    return [_finish(started[index], cache_limit) for index in range(len(sources))]
