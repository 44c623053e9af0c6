"""The peak RAM of converting a file and of refusing one, each in a new process. Linux only."""

from __future__ import annotations

import json
import re
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from comfy_w6a8.ops.files import safetensors_io
from comfy_w6a8.ops.formats import Spec

from . import ROOT

_CONVERT = """
import sys
import testbed
from comfy_w6a8.nodes.cli.main import main
print(open("/proc/self/status").read())
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read())
"""

_OPEN = """
import json, re, sys, time
from pathlib import Path
import testbed
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.sources import open_source

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

for name in sys.argv[1:]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = kilobytes("VmRSS"), time.perf_counter()
    try:
        open_source(Path(name))
    except W6A8Error as error:
        print(json.dumps([error.problem, time.perf_counter() - start, (kilobytes("VmHWM") - before) * 1024]))
"""


def of_conversion(folder: Path, layers: int, shape: tuple[int, int], sizes: str = "w6a8") -> tuple[int, int]:
    """Bytes of the source, and bytes of RAM that converting it adds at its peak."""
    weight, source = torch.randn(shape).bfloat16(), folder / "source.safetensors"
    specs = {f"blocks.{i // 2}.fc{i % 2}.weight": Spec(shape, weight.dtype) for i in range(layers)}
    safetensors_io.write(source, specs, {}, ((name, weight) for name in specs))
    command = [sys.executable, "-c", _CONVERT, str(source), "-o", str(folder), "--force", "--device", "cpu"]
    command += ["--sizes", sizes]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = map(int, re.findall(r"VmHWM:\s+(\d+)", printed))
    return source.stat().st_size, (after - before) * 1024


def _safetensors(header: bytes) -> bytes:
    return len(header).to_bytes(8, "little") + header


def _gguf(tensors: int, fields: int, rest: bytes = b"") -> bytes:
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + rest


def _strings(count: int) -> bytes:
    return struct.pack("<Q1sIIQ", 1, b"k", 9, 8, count) + struct.pack("<Q8s", 8, b"a string") * count


def _files_past_a_limit(size: int) -> dict[str, Callable[[], bytes]]:
    """Files by name. `size` bytes of filling come before the fault, where they can."""
    entry = b'"t":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},'
    text, deep = b'{"__metadata__":{"a":"', b"[" * 64 + b"]" * 64 + b"}"
    return {
        "header size.safetensors": lambda: _safetensors(b"{" + b" " * 100_000_000),
        "tensor count.safetensors": lambda: _safetensors(b"{" + entry * max(size // len(entry), 100_001)),
        "JSON depth.safetensors": lambda: _safetensors(text + b"a" * size + b'"},"t":' + deep),
        "JSON values.safetensors": lambda: _safetensors(b'{"t":[' + b"[]," * max(size // 3, 1_000_000)),
        "size.safetensors.index.json": lambda: b"{" + b" " * 32_000_000,
        "depth.safetensors.index.json": lambda: b'{"a":"' + b"a" * min(size, 31_000_000) + b'","b":' + deep,
        "tensor count.gguf": lambda: _gguf(1 << 40, 0),
        "header size.gguf": lambda: _gguf(0, 1, struct.pack("<Q", 1 << 40)),
        "string count.gguf": lambda: _gguf(0, 2, _strings(min(size // 16, 1_000_000)) + _strings(1_000_000)),
    }


def of_refusals(folder: Path, size: int) -> dict[str, tuple[str, float, int]]:
    """For each case: the refusal, its seconds, and its bytes of RAM."""
    files = _files_past_a_limit(size)
    for name, content in files.items():
        (folder / name).write_bytes(content())
    command = [sys.executable, "-c", _OPEN, *(str(folder / name) for name in files)]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return dict(zip(files, map(json.loads, lines), strict=True))
