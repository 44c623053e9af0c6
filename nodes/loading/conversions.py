"""A conversion inside ComfyUI: its checks, its progress bar, Cancel, and what it leaves on the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils

from ...kernels.log import log
from ...ops.convert.pipeline import Conversion
from ...ops.errors import W6A8Error
from ...ops.files import integrity, record
from ...ops.formats import TARGETS
from ...ops.planning.options import Options
from ...ops.planning.plan import Plan
from ...ops.planning.planner import make_plan
from ...ops.reports import report
from ...ops.sources.base import Source
from ..host import compat, notices
from ..host.model_origin import Origin, header_of

REPORTS = "w6a8_reports"  # the attachment that holds `report.describe` of each network that was quantized
_WORK_VRAM = 1 << 30
_SETTINGS = ("group_size", "effort", "keep", "include", "portable")
# Notes that are about another ComfyUI, or that ask nothing of the user.
_NO_WARNING = re.compile("without this pack|Stock loaders|pass through unchanged|become ComfyUI's|tower is read from")


def require_sound(paths: Sequence[Path]) -> None:
    integrity.require_sound(paths, lambda nbytes: comfy.model_management.throw_exception_if_processing_interrupted())


def require_readable(subject: Any) -> None:
    """Of a MODEL, a CLIP or a VAE. A stock loader reads the pack's files too, and does not look at their checksums."""
    patcher = compat.patcher_of(subject)
    compat.refuse_gguf(patcher.model)
    for origin in header_of(patcher):
        if record.KEY in origin.metadata and origin.path and origin.path.exists():
            require_sound([origin.path])


def no_network() -> W6A8Error:
    return W6A8Error("the input has no network that the pack knows", "Connect a diffusion model or a text encoder")


def options_from(group_size: str | int = 16, effort: str = "auto", **rest: Any) -> Options:
    return Options(int(group_size), effort, str(comfy.model_management.get_torch_device()), **rest)


def is_warning(note: str) -> bool:
    return not _NO_WARNING.search(note)


def _unused_settings(source: Source, plan: Plan, options: Options) -> list[str]:
    """A note on those that cannot act, because the layers are quantized already."""
    defaults, held = Options(), {stored.format.name for stored in source.stored.values()}
    unused = [name for name in _SETTINGS if getattr(options, name) != getattr(defaults, name)]
    if options.format == "w4a8" and TARGETS[options.format] not in held:
        unused.append("format")
    if plan.conversions() or not (held and unused):
        return []
    return [f"It is quantized already, so {' and '.join(unused)} changed nothing. Start from the original model."]


def start_conversion(source: Source, options: Options) -> Conversion:
    """Plan `source`, with ComfyUI's progress bar and Cancel attached."""
    if options.calibration:  # planning then works on the GPU too
        comfy.model_management.free_memory(_WORK_VRAM, options.work_device())
    plan = make_plan(source, options, comfy.model_management.throw_exception_if_processing_interrupted)
    for note in (*plan.notes, *_unused_settings(source, plan, options)):
        if not is_warning(note):
            log.info("W6A8: %s: %s", source.name, note)
        else:
            notices.warn(f"{Path(source.name).name}: {note}" if source.files else note)
    if plan.conversions():
        comfy.model_management.free_memory(_WORK_VRAM, options.work_device())
    bar = comfy.utils.ProgressBar(1000)

    def show(done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(1000 * done // max(total, 1))

    return Conversion(source, plan, options, show)


def origin_after(conversion: Conversion, chosen: bool = False) -> Origin:
    """Of the model that a finished conversion gave."""
    source, plan = conversion.source, conversion.plan
    passed_through = source.stored and not plan.conversions()
    made = source.record if passed_through else plan.record_of(source, conversion.errors)
    path = Path(source.name) if source.files else None
    return Origin(source.file_name, source.metadata, plan.specs(source), made, chosen, path=path)


def finish(conversion: Conversion) -> dict[str, Any]:
    result = report.describe(conversion.source, conversion.plan, conversion.errors)
    log.info("W6A8: %s: %s", conversion.source.name, report.summary(result))
    return result
