"""Peak RAM of a conversion, over the interpreter's own, as the number of layers grows. Linux only."""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from comfy_w6a8.ops.files import safetensors_io
from comfy_w6a8.ops.formats import Spec
from testbed import ROOT

from .timing import print_table

_CHILD = """
import sys
import benchmarks
from comfy_w6a8.nodes.cli.main import main
print(open("/proc/self/status").read())
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read())
"""


def measure(folder: Path, layers: int, shape: tuple[int, int]) -> tuple[int, int]:
    """Bytes of the source, and bytes of RAM that converting it adds at its peak."""
    weight, source = torch.randn(shape).bfloat16(), folder / "source.safetensors"
    specs = {f"blocks.{i // 2}.fc{i % 2}.weight": Spec(shape, weight.dtype) for i in range(layers)}
    safetensors_io.write(source, specs, {}, ((name, weight) for name in specs))
    command = [sys.executable, "-c", _CHILD, str(source), "-o", str(folder), "--force", "--device", "cpu"]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = map(int, re.findall(r"VmHWM:\s+(\d+)", printed))
    return source.stat().st_size, (after - before) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--shape", type=int, nargs=2, default=[12288, 3072])
    arguments = parser.parse_args()
    rows = []
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            size, peak = measure(Path(folder), layers, tuple(arguments.shape))
        rows.append([layers, f"{size / 1e9:.2f}", f"{size / layers / 2**20:.0f}", f"{peak / 2**20:.0f}"])
    print_table(["Layers", "Source GB", "Largest tensor MiB", "Peak MiB over the interpreter"], rows)


if __name__ == "__main__":
    main()
