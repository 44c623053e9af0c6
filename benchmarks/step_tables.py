"""The results of `benchmarks.step`, and their tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from testbed.families import FAMILIES
from testbed.kernel_times import KernelTime
from testbed.other_models import ALL_MODELS

from .contestants import OURS, TITLES
from .timing import print_table

HEADLINE = ("flux1", "qwen_image", "z_image", "wan", "ltx")  # the families of the first geometric mean
LONG_PASS_MS = 150


@dataclass
class Result:
    """Of one contestant on one family. What was not measured is None, and `failure` says why."""

    contestant: str
    backend: str = ""
    wall_ms: float | None = None
    host_ms: float | None = None  # until the call returns. Where that is the wall time, the GPU waits for Python
    peak_mib: float | None = None  # above what was allocated before the pass
    first_peak_mib: float | None = None  # the same, of a model's first pass
    new_size_ms: float | None = None  # that the first passes at another size take longer, together
    error: float | None = None  # relative L2, against BF16's output
    kernels: list[KernelTime] = field(default_factory=list)
    profiled_ms: float | None = None  # the wall time of the pass that gave `kernels`
    failure: str = ""

    @property
    def title(self) -> str:
        return TITLES[self.contestant] + (f", {self.backend}" if self.backend else "")

    def part_ms(self, part: str) -> float | None:
        return sum(kernel.ms for kernel in self.kernels if kernel.part == part) if self.kernels else None

    @property
    def outside_ms(self) -> float | None:
        """Wall time less the attention kernels' time.

        In a long pass, attention's time drifts with the card's heat by more than the profiler costs. So there both
        come from the profiled pass.
        """
        is_long = (self.part_ms("attention") or 0) > LONG_PASS_MS
        return _less(self.profiled_ms if is_long else self.wall_ms, self.part_ms("attention"))


def _less(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def _over(a: float | None, b: float | None) -> float | None:
    return None if a is None or not b else a / b


def _cell(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def ratios(results: list[Result]) -> dict[str, float | None]:
    """The pack against the others, by column title. Those of time are above 1 where the pack is faster."""

    def of(contestant: str, backend: str = "") -> Result:
        return next((r for r in results if (r.contestant, r.backend) == (contestant, backend)), Result(contestant))

    def saved_by_fusing(backend: str = "") -> float | None:
        return _less(of("unfused", backend).wall_ms, of("pack", backend).wall_ms)

    pack, dense = of("pack"), of("bf16")
    columns = {"Outside attention, over BF16": _over(dense.outside_ms, pack.outside_ms)}
    for name in TITLES:
        if name != "pack":
            columns[f"Over {TITLES[name]}"] = _over(of(name).wall_ms, pack.wall_ms)
    columns["Peak memory, of BF16's"] = _over(pack.peak_mib, dense.peak_mib)
    for backend in dict.fromkeys(result.backend for result in results if result.backend):
        columns[f"{backend} over BF16"] = _over(dense.wall_ms, of("pack", backend).wall_ms)
        columns[f"{backend} over stock INT8"] = _over(of("int8").wall_ms, of("pack", backend).wall_ms)
        columns[f"W5A8's time, of W6A8's, on {backend}"] = _over(
            of("w5a8", backend).wall_ms, of("pack", backend).wall_ms
        )
        columns[f"Share of fusing's gain on {backend}"] = _over(saved_by_fusing(backend), saved_by_fusing())
    return columns


def geometric_means(families: list[dict[str, float | None]]) -> dict[str, float | None]:
    """A column with a gap has no mean: one over fewer families would mislead."""
    means: dict[str, float | None] = {}
    for column in families[0]:
        values = [family.get(column) or 0.0 for family in families]
        means[column] = statistics.geometric_mean(values) if min(values) > 0 else None
    return means


def summary(by_family: Mapping[str, list[Result]]) -> dict[str, dict[str, float | None]]:
    """The ratios of each family, then their geometric means, by row title."""
    rows = {ALL_MODELS[name].title: ratios(results) for name, results in by_family.items()}
    everything = list(rows.values())
    if set(HEADLINE) < set(by_family):
        titles = [FAMILIES[name].title for name in HEADLINE]
        rows[f"Geometric mean of {', '.join(titles)}"] = geometric_means([rows[title] for title in titles])
    if len(everything) > 1:
        rows["Geometric mean of all"] = geometric_means(everything)
    return rows


def print_summary(by_family: Mapping[str, list[Result]]) -> None:
    rows = summary(by_family)
    columns = list(dict.fromkeys(name for row in rows.values() for name, value in row.items() if value is not None))
    print_table(["The pack", *columns], [[title, *(_cell(row.get(c)) for c in columns)] for title, row in rows.items()])


def _ours(part: str) -> Callable[[Result], str]:
    return lambda result: _cell(result.part_ms(part)) if result.contestant in OURS else ""


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Wall ms": lambda result: _cell(result.wall_ms),
    "Host": lambda result: _cell(result.host_ms),
    "Attention": lambda result: _cell(result.part_ms("attention")),
    "Outside attention": lambda result: _cell(result.outside_ms),
    "GEMM": _ours("gemm"),
    "Prepare": _ours("prepare"),
    "Dense layers": _ours("dense"),
    "The rest": _ours("rest"),
    "Launches": lambda result: str(sum(kernel.launches for kernel in result.kernels) or ""),
    "Peak MiB": lambda result: _cell(result.peak_mib, 0),
    "In the first pass": lambda result: _cell(result.first_peak_mib, 0),
    "New size, extra ms": lambda result: _cell(result.new_size_ms, 0),
    "Error": lambda result: _cell(result.error, 4),
}


def print_family(title: str, results: list[Result]) -> None:
    print_table([title, *_COLUMNS], [[r.title, *(cell(r) for cell in _COLUMNS.values())] for r in results])
    for result in results:
        if result.failure:
            print(f"{result.title} failed: {result.failure}\n", flush=True)


def print_kernels(result: Result, most: int) -> None:
    rows = [[kernel.name[:100], kernel.part, _cell(kernel.ms, 3), kernel.launches] for kernel in result.kernels[:most]]
    print_table([result.title, "Part", "ms", "Launches"], rows)
