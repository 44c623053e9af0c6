"""The converter's lines, errors and progress bar."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from ...kernels.log import printable
from ...ops.convert.pipeline import Progress
from ...ops.errors import W6A8Error
from ...ops.reports.results import Failed

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"


def say(line: str, stream: TextIO | None = None) -> None:
    """Names come from files and folders, and may hold what a terminal would obey."""
    print(printable(line), file=stream, flush=True)


def failed(source: object, error: Exception, output: Path | None = None) -> Failed:
    message = str(error) if isinstance(error, W6A8Error) else f"{source}: {type(error).__name__}: {error}"
    return Failed(str(source), message, str(output) if output else None)


def failure(source: object, error: Exception) -> Failed:
    """`failed`, and it says so."""
    result = failed(source, error)
    say(f"error: {result.message}", sys.stderr)
    return result


@contextlib.contextmanager
def progress(title: str) -> Iterator[Progress]:
    interval = 0.2 if sys.stderr.isatty() else 10
    with tqdm(desc=printable(title), bar_format=_BAR, leave=False, mininterval=interval) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
