"""Convert files to files: where each output goes, what a rerun skips, and what is never overwritten."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import W6A8Error
from ..planning.options import Options
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..reports import report
from ..sources import Source, open_source
from ..sources.base import STAMP
from ..sources.find import Found
from ..sources.shards import SAFETENSORS, whole_name
from . import safetensors_io
from .pipeline import Conversion, Progress

_ENDING = "_w6a8.safetensors"


class Job(NamedTuple):
    source: Path
    output: Path


def _model_of(path: Path) -> Path:
    return path.with_name(whole_name(path.name).name).resolve()


def assign_outputs(found: list[Found], output: Path) -> list[Job]:
    """`output` is one .safetensors file, or a folder that mirrors the folders of the sources."""
    # The shards of one model, as a shell's * gives them, are one source.
    found = list({_model_of(item.path): item for item in found}.values())
    if output.suffix.lower() in SAFETENSORS and not output.is_dir():
        if len(found) > 1:
            raise W6A8Error(f"{len(found)} sources cannot go into one file", "Give a folder as the output", file=output)
        return [Job(item.path, output) for item in found]
    jobs = [Job(item.path, output / f"{item.name}{_ENDING}") for item in found]
    # A rerun finds its own results when the output folder lies inside a source folder.
    made = {job.output.resolve() for job in jobs}
    jobs = [job for job in jobs if job.source.resolve() not in made or not _stamp_of(job.source)]
    claimed = {str(job.source.resolve()).casefold(): job.source for job in jobs}
    for job in jobs:
        other = claimed.setdefault(str(job.output.resolve()).casefold(), job.source)
        if other != job.source:
            raise W6A8Error(
                f"its output would collide with that of {other}", "Convert them separately", file=job.source
            )
    return jobs


def _stamp(source: Source, plan: Plan, options: Options) -> str:
    files = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, source.files)]
    layers = [(planned.name, planned.shape, str(planned.format)) for planned in plan.layers]
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name != "device"}
    digest = hashlib.sha256(repr((files, layers, settings)).encode())
    return json.dumps({"version": 1, "job": digest.hexdigest()[:32]})


def _stamp_of(path: Path) -> str | None:
    try:
        return safetensors_io.read_header(path).metadata.get(STAMP)
    except (W6A8Error, OSError):
        return None


@dataclasses.dataclass
class Prepared:
    """A job whose source is open and planned. Nothing is written yet."""

    job: Job
    options: Options
    source: Source
    plan: Plan
    metadata: dict[str, str]

    def size(self) -> int:
        return safetensors_io.file_size(self.plan.specs(self.source), self.metadata)

    def is_finished(self) -> bool:
        return _stamp_of(self.job.output) == self.metadata[STAMP]

    def preview(self) -> dict[str, Any]:
        return report.describe(self.source, self.plan, {})

    def run(self, force: bool = False, progress: Progress | None = None) -> dict[str, Any]:
        if self.job.output.exists() and not force:
            raise W6A8Error(
                "it exists and was not made from this source with these options",
                "Choose another output, or pass --force to replace it",
                file=self.job.output,
            )
        safetensors_io.make_room(self.job.output, self.size())
        conversion = Conversion(self.source, self.plan, self.options, progress)
        conversion.write(self.job.output, self.metadata)
        return report.describe(self.source, self.plan, conversion.errors)


def prepare(job: Job, options: Options) -> Prepared:
    source = open_source(job.source)
    if job.output.exists() and any(map(job.output.samefile, source.files)):
        raise W6A8Error("the output is the source itself", "Choose another output", file=job.source)
    plan = make_plan(source, options)
    return Prepared(job, options, source, plan, source.metadata | {STAMP: _stamp(source, plan, options)})
