"""Whether an existing output was made from this source with these options, so that a rerun may skip it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from pathlib import Path

from ..errors import W6A8Error
from ..files import record, safetensors_io
from ..files.checksums import sha256
from ..formats import AUTO
from ..planning.options import Options
from ..planning.plan import Plan
from ..sources import Source, open_source

_FIRST_OPTIONS = ("group_size", "effort", "keep", "include", "portable", "budget", "calibration")


def _first_stamp(output: Path, source: Source, plan: Plan, options: Options) -> str:
    """What the first release wrote. It knew a source by the sizes and times of its files."""
    formats = {planned.name: planned.format for planned in plan.layers}
    if options.budget is not None:  # it spent a budget a little differently
        made = open_source(output).stored
        formats = {name: made[name].format if name in made and name not in source.stored else None for name in formats}
    files = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, source.files)]
    layers = [(planned.name, planned.shape, str(formats[planned.name])) for planned in plan.layers]
    settings = {name: dataclasses.asdict(options)[name] for name in _FIRST_OPTIONS}
    digest = hashlib.sha256(repr((files, layers, settings)).encode())
    return json.dumps({"version": 1, "job": digest.hexdigest()[:32]})


def finished_record(output: Path, source: Source, plan: Plan, options: Options) -> record.Record | None:
    """The record of `output` if it is finished. That of a file of the first release is empty."""
    try:
        metadata = safetensors_io.read_header(output).metadata
        if not (made := record.read(metadata)):
            stamp = metadata.get(record.KEY)
            same = stamp and options.format == AUTO and stamp == _first_stamp(output, source, plan, options)
            return record.Record() if same else None
    except (W6A8Error, OSError):
        return None
    same = (
        (made.options, made.source_bytes) == (plan.provenance.options, plan.provenance.source_bytes)
        and made.calibration_sha256 == [sha256(Path(file.path)) for file in options.calibration]
        and made.source_sha256 == [sha256(file) for file in source.files]
    )
    return made if same else None
