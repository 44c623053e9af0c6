"""What the benchmark found: as values, as data for the node's table, and as Markdown to paste into a report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Check:
    title: str
    passed: list[str]
    failed: dict[str, str]  # the reason, by kernel


@dataclass(frozen=True)
class Timing:
    title: str
    tokens: int
    k: int
    n: int
    milliseconds: dict[str, float]  # by format. One that cannot run is absent
    speed_up: float | None  # the pack's, against the dense layer
    difference: float | None
    kernels: list[str]


@dataclass(frozen=True)
class Benchmark:
    """`checks` and `rows` are measured as they are read, which also fills `missing` and `left_out`."""

    machine: list[str]
    scarce_vram: int | None  # the bytes that were free, if too few
    dense: str
    formats: list[str]
    checks: Iterable[Check]
    rows: Iterable[Timing]
    missing: dict[str, str]  # why a format has no time
    left_out: list[str]  # the checks and rows for which memory ran out

    def finished(self) -> Benchmark:
        return replace(self, checks=list(self.checks), rows=list(self.rows))

    def warnings(self) -> Iterator[str]:
        if self.scarce_vram is not None:
            yield f"Only {self.scarce_vram / 2**30:.1f} GiB of VRAM was free, so the times may be too long."
        if self.left_out:
            names = "; ".join(self.left_out)
            yield f"Memory ran out, so these are missing: {names}. Close other programs and try again."


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def _head(*titles: str) -> list[str]:
    return ["", _row(*titles), _row(*["---"] * len(titles))]


def _check_row(check: Check) -> str:
    parts = [f"passed: {', '.join(check.passed)}"] if check.passed else []
    parts += [f"**{name} failed**: {why}" for name, why in check.failed.items()]
    return _row(check.title, "; ".join(parts) or "nothing to check: only the reference runs here")


def _timing_row(row: Timing, formats: list[str]) -> str:
    times = [f"{row.milliseconds[name]:.3g}" if name in row.milliseconds else "-" for name in formats]
    speed_up = "-" if row.speed_up is None else f"{row.speed_up:.2f}x"
    difference = "-" if row.difference is None else f"{row.difference:.1%}"
    kernels = ", ".join(row.kernels) or "-"
    return _row(row.title, str(row.tokens), f"{row.k} to {row.n}", *times, speed_up, difference, kernels)


def markdown(result: Benchmark) -> Iterator[str]:
    """Each line as soon as it is known."""
    yield from (f"- {line}" for line in result.machine)

    yield from _head("Self-check", "Result")
    yield from map(_check_row, result.checks)

    yield from _head("Work", "Tokens", "In to out", *result.formats, "Speed-up", "Difference", "Kernel")
    yield from (_timing_row(row, result.formats) for row in result.rows)

    yield ""
    yield f"Median milliseconds, on random weights. Speed-up and difference are the pack's against {result.dense}."
    yield from (f"- No time for {name}: {why}" for name, why in result.missing.items())
    yield from (f"- **{warning}**" for warning in result.warnings())


def for_panel(finished: Benchmark) -> dict[str, Any]:
    texts = {"warnings": list(finished.warnings()), "markdown": "\n".join(markdown(finished))}
    return {"kind": "benchmark", **asdict(finished), **texts}
