"""Peak RAM of a conversion, over the interpreter's own, as the number of layers grows. Linux only."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from testbed import peak_ram

from .timing import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--shape", type=int, nargs=2, default=[12288, 3072])
    parser.add_argument("--sizes", default="w6a8", help="as the converter takes them")
    arguments = parser.parse_args()
    rows = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            size, peak = peak_ram.of_conversion(Path(folder), layers, tuple(arguments.shape), arguments.sizes)
        rows.append([layers, f"{size / 1e9:.2f}", f"{size / layers / 2**20:.0f}", f"{peak / 2**20:.0f}"])
    print_table(["Layers", "Source GB", "Largest tensor MiB", "Peak MiB over the interpreter"], rows)


if __name__ == "__main__":
    main()
