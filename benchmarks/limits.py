"""Time and peak RAM to refuse a file that is past a limit, over those of the interpreter. Linux only."""

from __future__ import annotations

import tempfile
from pathlib import Path

from testbed import peak_ram

from .timing import print_table


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = peak_ram.of_refusals(Path(folder), 99_000_000)
    rows = [[name, f"{seconds:.2f}", f"{peak / 2**20:.0f}", why] for name, (why, seconds, peak) in results.items()]
    print_table(["File", "Seconds", "Peak MiB", "Refusal"], rows)


if __name__ == "__main__":
    main()
