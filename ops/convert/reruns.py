"""Whether an existing output was made from this source with these options, so that a rerun may skip it."""

from __future__ import annotations

from pathlib import Path

from ..errors import W6A8Error
from ..files import record, safetensors_io
from ..files.checksums import sha256
from ..planning.options import Options
from ..planning.plan import Plan
from ..sources import Source


def finished_record(output: Path, source: Source, plan: Plan, options: Options) -> record.Record | None:
    """The record of `output` if it is finished."""
    try:
        made = record.read(safetensors_io.read_header(output).metadata)
    except (W6A8Error, OSError):
        return None
    if made is None:
        return None
    same = (
        options.match(made.options)
        and made.source_bytes == plan.provenance.source_bytes
        and made.calibration_sha256 == [sha256(Path(file.path)) for file in options.calibration]
        and made.source_sha256 == [sha256(file) for file in source.files]
    )
    return made if same else None
