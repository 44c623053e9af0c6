"""Convert files to files: where each output goes, what a rerun skips, and what is never overwritten."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import Note, W6A8Error
from ..files import integrity, output_file, record, safetensors_io
from ..formats import AUTO
from ..planning.options import Options
from ..planning.plan import Plan
from ..planning.planner import make_plan
from ..reports import report
from ..sources import Source, open_source
from ..sources.find import Found
from ..sources.shards import SAFETENSORS, SUFFIXES, whole_name
from .pipeline import Conversion, Progress

_NOT_HASHED_YET = "0" * 64  # holds the room in the header
_NO_FOLDERS = (*SUFFIXES, ".safetensor", ".onnx", ".zip", ".json", ".html", ".md", ".txt")


class Job(NamedTuple):
    source: Path
    output: Path


def _model_of(path: Path) -> Path:
    return path.with_name(whole_name(path.name).name).resolve()


def assign_outputs(found: list[Found], output: Path, target: str = AUTO) -> list[Job]:
    """`output` is one .safetensors file, or a folder that mirrors the folders of the sources."""
    # The shards of one model, as a shell's * gives them, are one source.
    found = list({_model_of(item.path): item for item in found}.values())
    if output.suffix.lower() in SAFETENSORS and not output.is_dir():
        if len(found) > 1:
            raise W6A8Error(f"{len(found)} sources cannot go into one file", "Give a folder as the output", file=output)
        return [Job(item.path, output) for item in found]
    if output.is_file() or (output.suffix.lower() in _NO_FOLDERS and not output.is_dir()):
        remedy = "Give a name that ends in .safetensors, or a folder"
        raise W6A8Error("the converter writes only safetensors files", remedy, file=output)
    ending = f"_{'w6a8' if target == AUTO else target}.safetensors"
    jobs = [Job(item.path, output / f"{item.name}{ending}") for item in found]
    # A rerun finds its own results when the output folder lies inside a source folder.
    made = {job.output.resolve() for job in jobs}
    jobs = [job for job in jobs if job.source.resolve() not in made or not _is_ours(job.source)]
    claimed = {str(job.source.resolve()).casefold(): job.source for job in jobs}
    for job in jobs:
        other = claimed.setdefault(str(job.output.resolve()).casefold(), job.source)
        if other != job.source:
            raise W6A8Error(
                f"its output would collide with that of {other}", "Convert them separately", file=job.source
            )
    return jobs


def _is_ours(path: Path) -> bool:
    try:
        return record.KEY in safetensors_io.read_header(path).metadata
    except (W6A8Error, OSError):
        return False


@dataclass(frozen=True)
class Prepared:
    """A job whose source is open and planned. Nothing is written yet."""

    job: Job
    options: Options
    source: Source
    plan: Plan
    earlier: record.Record | None = None  # of the output, where that is a result of this very job
    is_finished: bool = False  # that result is sound

    def size(self) -> int:
        return safetensors_io.file_size(self.plan.file_specs(self.source), self.plan.widest_header(self.source))

    def with_note(self, text: str) -> Prepared:
        return replace(self, plan=replace(self.plan, notes=[*self.plan.notes, Note(text)])) if text else self

    def describe(self) -> report.Report:
        """The report of the earlier result, or else of the plan."""
        made = self.earlier or replace(self.plan.record_of(self.source, {}), source_sha256=[], calibration_sha256=[])
        return report.describe(
            self.source, self.plan, made.weight_errors | made.output_errors if self.earlier else {}, made
        )

    def as_rerun(self) -> Prepared:
        """With the output's record, if it was made from this source with these options."""
        try:
            made = record.read(safetensors_io.read_header(self.job.output).metadata)
        except (W6A8Error, OSError):
            return self
        if not (
            made
            and self.options.match(made.options)
            and made.source_bytes == self.plan.provenance.source_bytes
            and made.calibration_sha256 == [integrity.sha256(Path(file.path)) for file in self.options.calibration]
            and made.source_sha256 == [integrity.sha256(file) for file in self.source.files]
        ):
            return self
        try:
            integrity.require_sound([self.job.output])
        except W6A8Error as error:
            return replace(self, earlier=made).with_note(f"The earlier result is made again, because {error.problem}.")
        output_file.clear_leftovers(self.job.output)
        return replace(self, earlier=made, is_finished=True)

    def run(self, force: bool = False, progress: Progress | None = None) -> report.Report:
        force = force or self.earlier is not None
        if self.job.output.exists() and not force:
            raise W6A8Error(
                "it exists and was not made from this source with these options, or its header is damaged",
                "Choose another output, or pass --force to replace it",
                file=self.job.output,
            )
        output_file.make_room(self.job.output, self.size())
        conversion, count = Conversion(self.source, self.plan, self.options, progress), len(self.source.files)
        with integrity.hashing(
            [*self.source.files, *(Path(file.path) for file in self.options.calibration)]
        ) as digests:
            made = conversion.write(
                self.job.output,
                force,
                lambda: {"source_sha256": digests()[:count], "calibration_sha256": digests()[count:]},
            )
        return report.describe(self.source, self.plan, conversion.errors, made)


def prepare(job: Job, options: Options) -> Prepared:
    source = open_source(job.source, target=options.format)
    if job.output.exists() and any(map(job.output.samefile, source.files)):
        raise W6A8Error("the output is the source itself", "Choose another output", file=job.source)
    plan = make_plan(source, options)
    unhashed = replace(
        plan.provenance,
        source_sha256=[_NOT_HASHED_YET] * len(source.files),
        calibration_sha256=[_NOT_HASHED_YET] * len(options.calibration),
    )
    plan = replace(plan, provenance=unhashed)
    safetensors_io.require_readable(job.source, plan.specs(source), plan.widest_header(source))
    return Prepared(job, options, source, plan).with_note(record.note_on_the_rest(source.metadata))
