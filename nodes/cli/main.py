"""The arguments, messages and exit codes of the converter."""

from __future__ import annotations

import argparse
import io
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NoReturn

from ...kernels.log import printable
from ...ops.convert import batch
from ...ops.convert.verify import verify
from ...ops.errors import W6A8Error
from ...ops.planning.options import Options
from ...ops.reports import format_comparison, model_card, report, report_file
from ...ops.reports.results import Converted, Failed, Result, Verified
from ...ops.sources import open_source
from ...ops.sources.find import Found, find
from . import benchmark, doctor, flags
from .converter import Converter
from .flags import Card
from .terminal import failure, progress, say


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


def _verify(path: Path, source: Path | None) -> Verified:
    with progress(path.name) as show:
        verified = verify(path, source, show)
    for note in verified.notes:
        say(f"note: {path}: {note}")
    say(f"{path}: {verified}")
    for line in report.provenance_lines(verified.record):
        say(f"  {line}")
    return verified


def _ranked(result: Converted, ranking_of: Callable[[str], list[report.RankingRow] | str]) -> Converted:
    if isinstance(ranking := ranking_of(result.source), str):
        checks = [*result.report.checks, report.Check("ranking", False, ranking)]
        return replace(result, report=replace(result.report, checks=checks))
    return replace(result, report=replace(result.report, ranking=ranking))


def _ranking(source: str, options: Options) -> list[report.RankingRow] | str:
    """Or why there is none."""
    try:
        ranking = format_comparison.rank(open_source(Path(source)), options)
    except (W6A8Error, OSError) as error:  # the rest of the report is still wanted
        say(f"Formats could not be ranked: {error}")
        return str(error)
    print(f"{printable(source)}:\n{report.ranking_table(ranking)}")
    return ranking


def _verified(found: list[Found], sizes: list[batch.Size], arguments: argparse.Namespace) -> Iterator[Result]:
    pairs: list[tuple[Path, Path | None]]
    if arguments.sources:
        pairs = [(job.output, job.source) for job in batch.assign_outputs(found, arguments.verify, sizes)]
    else:
        pairs = [(item.path, None) for item in find(str(arguments.verify))]
    for path, source in pairs:
        try:
            yield _verify(path, source)
        except Exception as error:  # one bad file must not stop the rest
            yield failure(path, error)


def _converted(
    found: list[Found], sizes: list[batch.Size], card: Card | None, arguments: argparse.Namespace
) -> Iterator[Result]:
    jobs = batch.assign_outputs(found, arguments.output or Path(), sizes)
    for _, of_one_source in groupby(jobs, key=lambda job: job.source):
        yield from Converter(list(of_one_source), card, arguments.force, arguments.dry_run).run()


def _write_report(path: Path, results: list[Result], force: bool) -> None:
    report_file.write(path, results, force)
    if path.suffix.lower() == ".md":
        unstated = (one.source for one in results if isinstance(one, Converted) and not one.credits.licences)
        for source in dict.fromkeys(unstated):
            say(f"note: {source}: {model_card.NO_LICENCE}")


def _run(arguments: argparse.Namespace) -> int:
    options = flags.options_from(arguments)
    sizes = flags.sizes_from(arguments, options)
    card = None if arguments.verify else Card.from_flags(arguments, options)
    results: list[Result] = []
    found: list[Found] = []
    for text in arguments.sources:
        try:
            found += find(text)
        except (W6A8Error, OSError) as error:
            results.append(failure(text, error))
    results += _verified(found, sizes, arguments) if arguments.verify else _converted(found, sizes, card, arguments)
    if arguments.rank:
        ranking_of = cache(partial(_ranking, options=options))
        results = [_ranked(result, ranking_of) if isinstance(result, Converted) else result for result in results]
    if arguments.report:
        _write_report(arguments.report, results, arguments.force)
    failed = sum(isinstance(result, Failed) for result in results)
    if failed and len(results) > 1:
        print(f"{failed} of {len(results)} {'files' if len(sizes) > 1 else 'sources'} failed.", file=sys.stderr)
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
        say(f"error: {error}", sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Finished files are whole; run the same command to go on.", file=sys.stderr)
        return 130
