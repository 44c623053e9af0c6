"""One source on the command line: plan each of its sizes, skip the finished ones, and write the rest together."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...ops.convert import batch
from ...ops.planning import card_fit, working_memory
from ...ops.planning.budget_plan import count_weights
from ...ops.reports import card_report, report
from ...ops.reports.credits import credits_of
from ...ops.reports.results import Converted, Failed
from . import calibration
from .flags import Card
from .terminal import failed, progress, say


@dataclass
class Converter:
    jobs: Sequence[batch.Job]  # of one source
    card: Card | None
    force: bool
    dry_run: bool
    _results: dict[str, Converted | Failed] = field(default_factory=dict)  # by the output
    _said: set[str] = field(default_factory=set)

    def _say_once(self, line: str, is_error: bool = False) -> None:
        """What is true of the source is true of each size."""
        if line not in self._said:
            self._said.add(line)
            say(line, sys.stderr if is_error else None)

    def _note(self, text: str) -> None:
        self._say_once(f"note: {self.jobs[0].source}: {text}")

    @contextlib.contextmanager
    def _failing(self, *jobs: batch.Job) -> Iterator[None]:
        """One bad file must not stop the rest."""
        try:
            yield
        except Exception as error:
            for job in jobs:
                result = self._results[str(job.output)] = failed(job.source, error, job.output)
                self._say_once(f"error: {result.message}", is_error=True)

    def _done(self, prepared: batch.Prepared, status: str, described: report.Report) -> Converted:
        job, source, plan, size = prepared.job, prepared.source, prepared.plan, prepared.size()
        need = working_memory.estimate(source, self.card.size if self.card else None)
        result = self._results[str(job.output)] = Converted(
            source=str(job.source),
            output=str(job.output),
            file_bytes=size,
            fit=card_report.describe(source, plan, job.options, self.card.room(source)) if self.card else None,
            status=status,
            report=described,
            bits_per_weight=8 * size / count_weights([source]),
            smallest_card=card_report.smallest_card(card_fit.resident_bytes(source, plan), need),
            credits=credits_of(source),
        )
        return result

    def _say_what_opens(self, result: Converted) -> None:
        if result.report.record:
            say(f"  Loads in: {report.loads_in(result.report.record)}")

    def _show_plan(self, prepared: batch.Prepared) -> None:
        result = self._done(prepared, "planned", prepared.describe())
        print(report.table(result.report))
        title = result.output if len(self.jobs) > 1 else result.source
        say(f"{title}: {report.summary(result.report)}. Final size: {result.file_bytes:,} bytes")
        self._say_what_opens(result)
        if result.fit:
            print(f"\n{card_report.as_text(result.fit)}")

    def _unwritten(self) -> list[batch.Prepared]:
        """The jobs that need writing, and can be written. The others have their result by then."""
        shared, unwritten = batch.SharedSource(self.jobs[0].source), list[batch.Prepared]()
        for job in self.jobs:
            with self._failing(job):
                prepared = self.card.prepare(job, shared) if self.card else batch.prepare(job, shared)
                if not (self.force or self.dry_run):
                    prepared = prepared.as_rerun(shared.sha256)
                if prepared.is_finished:
                    self._done(prepared, "skipped", prepared.describe())
                    say(f"{job.output}: finished earlier, skipped")
                    continue

                for note in prepared.plan.notes:
                    self._note(note.text)
                if self.dry_run:
                    self._show_plan(prepared)
                    continue

                if self.card:
                    self._say_once(card_report.about_room(self.card.room(prepared.source)))
                prepared.require_room(self.force, taken=sum(one.size() for one in unwritten))
                unwritten.append(prepared)
        return unwritten

    def _write(self, reading: Sequence[batch.Prepared]) -> None:
        first = reading[0].job
        with progress(first.output.name if len(reading) == 1 else f"{len(reading)} sizes") as show:
            outcomes = batch.write(reading, self.force, show)
        for prepared, outcome in zip(reading, outcomes, strict=True):
            with self._failing(prepared.job):
                described = report.describe_file(prepared.source, prepared.plan, outcome.result())
                result = self._done(prepared, "converted", described)
                say(f"{result.output}: {report.summary(described)}")
                self._say_what_opens(result)

    def run(self) -> list[Converted | Failed]:
        """In the order of the jobs."""
        unwritten = self._unwritten()
        with self._failing(*(one.job for one in unwritten)), calibration.calibrated(unwritten, self._note) as planned:
            for reading in batch.readings(planned):
                with self._failing(*(prepared.job for prepared in reading)):
                    self._write(reading)
        return [self._results[str(job.output)] for job in self.jobs]
