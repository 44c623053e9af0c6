"""A conversion inside ComfyUI: its checks, its progress bar, Cancel, and what it leaves on the model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils

from ...kernels.log import log
from ...ops.convert.pipeline import WORK_VRAM, Conversion, Progress
from ...ops.errors import Note, W6A8Error
from ...ops.files import integrity, record
from ...ops.formats import AUTO, TARGETS
from ...ops.planning.options import SETTINGS, Options
from ...ops.planning.plan import Plan
from ...ops.planning.planner import make_plan
from ...ops.reports import report
from ...ops.sources.base import Source
from ..host import compat, notices
from ..host.progress import Stretch
from ..patches import format_names
from .model_origin import Origin, header_of

REPORTS = "w6a8_reports"  # the attachment that holds `report.describe` of each network that was quantized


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


def options_from(**inputs: Any) -> Options:
    return Options.from_inputs(device=str(comfy.model_management.get_torch_device()), **inputs)


def _unused_settings(source: Source, plan: Plan, options: Options) -> list[Note]:
    """A note on those that cannot act, because the layers are quantized already."""
    if plan.conversions() or not (held := plan.formats(source).values()):
        return []
    defaults, wanted = Options(), TARGETS[options.format]
    unused = [name for name in SETTINGS if name not in ("format", "calibrate")]
    unused = [name for name in unused if getattr(options, name) != getattr(defaults, name)]
    if wanted.bits < TARGETS[AUTO].bits and not any(isinstance(stored, wanted) for stored in held):
        unused.append("format")
    advice = f"It is quantized already, so {' and '.join(unused)} changed nothing. Start from the original model."
    return [Note(advice)] if unused else []


def start_conversion(source: Source, options: Options, progress: Progress | None = None) -> Conversion:
    """Plan `source`, with ComfyUI's progress bar and Cancel attached."""
    format_names.install()
    plan = make_plan(source, options)
    for note in (*plan.notes, *_unused_settings(source, plan, options)):
        if not note.is_warning:
            log.info("W6A8: %s: %s", source.name, note.text)
        else:
            notices.warn(f"{Path(source.name).name}: {note.text}" if source.files else note.text)
    if plan.conversions():
        comfy.model_management.free_memory(WORK_VRAM, options.work_device())
    return Conversion(source, plan, options, progress or progress_bar())


def progress_bar() -> Progress:
    return Stretch()


def origin_after(conversion: Conversion, chosen: bool = False) -> Origin:
    """Of the model that a finished conversion gave."""
    source, plan = conversion.source, conversion.plan
    passed_through = plan.formats(source) and not plan.conversions()
    made = source.record if passed_through else plan.record_of(source, conversion.errors)
    path, sizes = Path(source.name) if source.files else None, source.layer_bytes()
    layers = {planned.name: (planned, sizes[planned.name]) for planned in plan.layers}
    return Origin(source.file_name, source.metadata, plan.specs(source), made, chosen, path=path, layers=layers)


def finish(conversion: Conversion) -> report.Report:
    result = report.describe(conversion.source, conversion.plan, conversion.errors)
    log.info("W6A8: %s: %s", conversion.source.name, report.summary(result))
    return result
