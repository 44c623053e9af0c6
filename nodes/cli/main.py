"""The arguments, messages and exit codes of the converter."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TextIO

from tqdm import tqdm

from ...kernels.log import printable
from ...ops.convert import batch
from ...ops.convert.pipeline import Progress
from ...ops.convert.verify import verify
from ...ops.errors import W6A8Error
from ...ops.planning.options import Options
from ...ops.reports import card_report, format_comparison, report, report_file
from ...ops.reports.results import Converted, Failed, Result, Verified
from ...ops.sources import open_source
from ...ops.sources.find import Found, find
from . import benchmark, doctor, flags
from .flags import Card

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description="Convert diffusion models and text encoders to W6A8 for ComfyUI.")
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="a file, a folder, or a Hugging Face id: owner/name[/file]")
    add("-o", "--output", "--out", type=flags.path, help="a .safetensors file for one source, otherwise a folder")
    flags.add_to(parser)
    add("--dry-run", action="store_true", help="print each layer's format and the final size; convert nothing")
    add("--verify", type=flags.path, metavar="W6A8", help="only check this file or folder, against any SOURCE")
    add("--doctor", action="store_true", help="print versions, the card and each backend's state, for bug reports")
    add("--benchmark", action="store_true", help="check the kernels on this card and time them; it needs no model")
    add("--force", action="store_true", help="replace existing outputs, and the report")
    return parser


def _say(line: str, stream: TextIO | None = None) -> None:
    """Names come from files and folders, and may hold what a terminal would obey."""
    print(printable(line), file=stream, flush=True)


def _failure(source: object, error: Exception) -> Failed:
    message = str(error) if isinstance(error, W6A8Error) else f"{source}: {type(error).__name__}: {error}"
    _say(f"error: {message}", sys.stderr)
    return Failed(str(source), message)


@contextlib.contextmanager
def _progress(path: Path) -> Iterator[Progress]:
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(desc=printable(path.name), bar_format=_BAR, leave=False, mininterval=interval) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def _verify(path: Path, source: Path | None) -> Verified:
    with _progress(path) as show:
        verified = verify(path, source, show)
    for note in verified.notes:
        _say(f"note: {path}: {note}")
    _say(f"{path}: {verified}")
    for line in report.provenance_lines(verified.record):
        _say(f"  {line}")
    return verified


def _convert(job: batch.Job, options: Options, card: Card | None, arguments: argparse.Namespace) -> Converted:
    prepared, fit = card.prepare(job, options) if card else (batch.prepare(job, options), None)
    converted = partial(Converted, str(job.source), str(job.output))
    if not (arguments.force or arguments.dry_run):
        prepared = prepared.as_rerun()
    if prepared.is_finished:
        _say(f"{job.output}: finished earlier, skipped")
        return converted(job.output.stat().st_size, fit, "skipped", prepared.describe())
    for note in prepared.plan.notes:
        _say(f"note: {job.source}: {note.text}")
    if arguments.dry_run:
        result = prepared.describe()
        print(report.table(result))
        _say(f"{job.source}: {report.summary(result)}. Final size: {prepared.size():,} bytes")
        if fit:
            print(f"\n{card_report.as_text(fit)}")
        return converted(prepared.size(), fit, "planned", result)
    if fit:
        _say(fit.text)
    with _progress(job.output) as show:
        result = prepared.run(arguments.force, show)
    _say(f"{job.output}: {report.summary(result)}")
    return converted(prepared.size(), fit, "converted", result)


def _ranked(result: Converted, options: Options) -> Converted:
    try:
        ranking = format_comparison.rank(open_source(Path(result.source)), options)
    except (W6A8Error, OSError) as error:  # the rest of the report is still wanted
        _say(f"Formats could not be ranked: {error}")
        checks = [*result.report.checks, report.Check("ranking", False, str(error))]
        return replace(result, report=replace(result.report, checks=checks))
    print(f"{printable(result.source)}:\n{report.ranking_table(ranking)}")
    return replace(result, report=replace(result.report, ranking=ranking))


def _tasks(
    found: list[Found], options: Options, card: Card | None, arguments: argparse.Namespace
) -> list[tuple[Path, Callable[[], Result]]]:
    if not arguments.verify:
        jobs = batch.assign_outputs(found, arguments.output or Path(), options.format)
        return [(job.source, partial(_convert, job, options, card, arguments)) for job in jobs]
    if arguments.sources:
        jobs = batch.assign_outputs(found, arguments.verify, options.format)
        return [(job.output, partial(_verify, job.output, job.source)) for job in jobs]
    return [(item.path, partial(_verify, item.path, None)) for item in find(str(arguments.verify))]


def _run(arguments: argparse.Namespace) -> int:
    options = flags.options_from(arguments)
    card = None if arguments.verify else Card.from_flags(arguments, options)
    results: list[Result] = []
    found: list[Found] = []
    for text in arguments.sources:
        try:
            found += find(text)
        except (W6A8Error, OSError) as error:
            results.append(_failure(text, error))
    for path, task in _tasks(found, options, card, arguments):
        try:
            results.append(task())
        except Exception as error:  # one bad file must not stop the rest
            results.append(_failure(path, error))
    if arguments.rank:
        results = [_ranked(result, options) if isinstance(result, Converted) else result for result in results]
    if arguments.report:
        report_file.write(arguments.report, results, arguments.force)
    failed = sum(isinstance(result, Failed) for result in results)
    if failed and len(results) > 1:
        print(f"{failed} of {len(results)} sources failed.", file=sys.stderr)
    return 1 if failed else 0


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    about_machine = doctor.lines if arguments.doctor else benchmark.lines if arguments.benchmark else None
    if arguments.benchmark and (arguments.sources or arguments.verify or arguments.doctor):
        parser.error("--benchmark takes no SOURCE, and goes with neither --verify nor --doctor")
    if arguments.verify:
        if arguments.output or arguments.dry_run:
            parser.error("--verify takes the place of -o and --dry-run")
    elif not (arguments.sources or about_machine):
        parser.error("a SOURCE is required")
    elif arguments.output is None and not (arguments.dry_run or about_machine):
        parser.error("-o OUTPUT is required")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every file name
    logging.basicConfig(format="%(message)s")
    try:
        if about_machine:
            for line in about_machine(Options(device=arguments.device).work_device()):
                print(line, flush=True)  # so that a crash in a driver leaves the lines before it
            return 0
        return _run(arguments)
    except (W6A8Error, OSError) as error:
        _say(f"error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Finished files are whole; run the same command to go on.", file=sys.stderr)
        return 130
