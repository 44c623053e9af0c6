"""Convert files to files: where each output goes, what a rerun skips, and what is never overwritten."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..errors import Note, W6A8Error
from ..files import integrity, output_file, record, safetensors_io
from ..formats import AUTO, INT8, TARGETS, OwnFormat
from ..planning.options import Options
from ..planning.plan import LayerPlan, Plan
from ..planning.planner import make_plan
from ..reports import report
from ..sources import Source, open_source
from ..sources.find import Found
from ..sources.shards import SAFETENSORS, SUFFIXES, whole_name
from .pipeline import Conversion, Output, Progress

_NOT_HASHED_YET = "0" * 64  # holds the room in the header
_NO_FOLDERS = (*SUFFIXES, ".safetensor", ".onnx", ".zip", ".json", ".html", ".md", ".txt")


class Size(NamedTuple):
    """One of the files that are made of each source."""

    name: str  # the end of a file's name in a folder, such as w6a8 or 5.5bpw
    options: Options


class Job(NamedTuple):
    source: Path
    output: Path
    options: Options


def _model_of(path: Path) -> Path:
    return path.with_name(whole_name(path.name).name).resolve()


def assign_outputs(found: list[Found], output: Path, sizes: Sequence[Size]) -> list[Job]:
    """`output` is one .safetensors file, or a folder that mirrors the folders of the sources."""
    # The shards of one model, as a shell's * gives them, are one source.
    found = list({_model_of(item.path): item for item in found}.values())
    if output.suffix.lower() in SAFETENSORS and not output.is_dir():
        if len(found) > 1 or len(sizes) > 1:
            several = f"{len(found)} sources" if len(found) > 1 else f"{len(sizes)} sizes"
            raise W6A8Error(f"{several} cannot go into one file", "Give a folder as the output", file=output)
        return [Job(item.path, output, sizes[0].options) for item in found]
    if output.is_file() or (output.suffix.lower() in _NO_FOLDERS and not output.is_dir()):
        remedy = "Give a name that ends in .safetensors, or a folder"
        raise W6A8Error("the converter writes only safetensors files", remedy, file=output)
    jobs = [
        Job(item.path, output / f"{item.name}_{size.name}.safetensors", size.options)
        for item in found
        for size in sizes
    ]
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


def _layout(source: Source) -> tuple[object, ...]:
    entries = [(name, entry.spec, entry.origin, entry.as_stored is None) for name, entry in source.tensors.items()]
    return entries, source.stored, source.finished


class SharedSource:
    """One model for all of its sizes: it is opened, and hashed for a rerun, no more often than it must be."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sha256 = cache(integrity.sha256)
        self._by_target: dict[str, Source] = {}

    def open(self, target: str) -> Source:
        """The format that is asked for decides which packed layers are decoded. Formats that agree get one source."""
        if target not in self._by_target:
            opened = list(self._by_target.values())
            is_plain = opened and not (opened[0].stored or any(entry.origin for entry in opened[0].tensors.values()))
            source = opened[0] if is_plain else open_source(self.path, target=target)
            self._by_target[target] = next((one for one in opened if _layout(one) == _layout(source)), source)
        return self._by_target[target]


def _is_same_format(recorded: object, options: Options, source: Source) -> bool:
    """`auto` and the format that it stands for differ only under a budget, or on a source with layers to leave."""
    synonyms = (AUTO, TARGETS[AUTO].option)
    may_differ = options.budget is not None or source.stored or source.record or source.finished
    return recorded in synonyms and options.format in synonyms and not may_differ


def _as_written(plan: Plan, source: Source, output: Path) -> Plan:
    """With the formats that the file has. Another version of the pack may have chosen others than today's."""
    written, planned_formats = open_source(output, rename=False, target=INT8.option).stored, plan.formats(source)

    def corrected(planned: LayerPlan) -> LayerPlan:
        held = written[planned.name].format if planned.name in written else None
        if held == planned_formats.get(planned.name):
            return planned
        return LayerPlan(planned.name, planned.shape, held if isinstance(held, OwnFormat) else None, "as it was made")

    return replace(plan, layers=list(map(corrected, plan.layers)))


@dataclass(frozen=True)
class Prepared:
    """A job whose source is open and planned. Nothing is written yet."""

    job: Job
    source: Source
    plan: Plan
    earlier: record.Record | None = None  # of the output, where that is a result of this very job
    is_finished: bool = False  # that result is sound

    def size(self) -> int:
        if self.is_finished:
            return self.job.output.stat().st_size
        return safetensors_io.file_size(self.plan.file_specs(self.source), self.plan.widest_header(self.source))

    def with_note(self, text: str) -> Prepared:
        return replace(self, plan=replace(self.plan, notes=[*self.plan.notes, Note(text)])) if text else self

    def describe(self) -> report.Report:
        """The report of the finished result, or else of the plan."""
        if self.is_finished and self.earlier:
            return report.describe_file(self.source, self.plan, self.earlier)
        planned = replace(self.plan.record_of(self.source, {}), source_sha256=[], calibration_sha256=[])
        return report.describe_file(self.source, self.plan, planned)

    def as_rerun(self, sha256: Callable[[Path], str]) -> Prepared:
        """With the output's record, if it was made from this source with these options."""
        options, output = self.job.options, self.job.output
        is_self_calibrated = options.calibrate and not options.calibration  # those statistics were not kept
        try:
            made = record.read(safetensors_io.read_header(output).metadata)
        except (W6A8Error, OSError):
            return self
        if made and _is_same_format(made.options.get("format", AUTO), options, self.source):
            options = replace(options, format=made.options.get("format", AUTO))
        if not (
            made
            and options.match(made.options)
            and made.source_bytes == self.plan.provenance.source_bytes
            and (is_self_calibrated or made.calibration_sha256 == [sha256(Path(f.path)) for f in options.calibration])
            and made.source_sha256 == [sha256(file) for file in self.source.files]
        ):
            return self
        try:
            integrity.require_sound([output])
        except W6A8Error as error:
            return replace(self, earlier=made).with_note(f"The earlier result is made again, because {error.problem}.")
        output_file.clear_leftovers(output)
        return replace(self, plan=_as_written(self.plan, self.source, output), earlier=made, is_finished=True)

    def require_room(self, force: bool, taken: int = 0) -> None:
        """For its name, and for its bytes beside those that are `taken` by the files that are written with it."""
        if self.job.output.exists() and not (force or self.earlier):
            raise W6A8Error(
                "it exists and was not made from this source with these options, or its header is damaged",
                "Choose another output, or pass --force to replace it",
                file=self.job.output,
            )
        output_file.make_room(self.job.output, self.size(), taken)


def prepare(job: Job, shared: SharedSource) -> Prepared:
    source = shared.open(job.options.format)
    if job.output.exists() and any(map(job.output.samefile, source.files)):
        raise W6A8Error("the output is the source itself", "Choose another output", file=job.source)
    plan = make_plan(source, job.options)
    unhashed = replace(
        plan.provenance,
        source_sha256=[_NOT_HASHED_YET] * len(source.files),
        calibration_sha256=[_NOT_HASHED_YET] * len(job.options.calibration),
    )
    plan = replace(plan, provenance=unhashed)
    safetensors_io.require_readable(job.source, plan.specs(source), plan.widest_header(source))
    return Prepared(job, source, plan).with_note(record.note_on_the_rest(source.metadata))


def readings(jobs: Sequence[Prepared]) -> list[list[Prepared]]:
    """Those that one reading of their source serves, together."""
    by_source: dict[int, list[Prepared]] = {}
    for prepared in jobs:
        by_source.setdefault(id(prepared.source), []).append(prepared)
    return list(by_source.values())


def write(reading: Sequence[Prepared], force: bool, progress: Progress | None = None) -> list[Future[record.Record]]:
    """The outcome of each job of one of the `readings`. Each has passed `require_room`."""
    files, calibration = reading[0].source.files, reading[0].job.options.calibration
    with integrity.hashing([*files, *(Path(file.path) for file in calibration)]) as digests:

        def hashes() -> dict[str, list[str]]:
            return {"source_sha256": digests()[: len(files)], "calibration_sha256": digests()[len(files) :]}

        outputs = {}
        for one in reading:
            conversion = Conversion(one.source, one.plan, one.job.options, progress)
            outputs[conversion] = Output(one.job.output, force or one.earlier is not None, hashes)
        return Conversion.write_together(outputs)
