"""The converter's flags for how to quantize and what to report."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from ..ops.errors import W6A8Error
from ..ops.plan import Options
from ..ops.quantizer import EFFORTS, GROUP_SIZES


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--group-size", type=int, choices=GROUP_SIZES, default=16, help="weights per scale; 16 has the least error")
    add("--effort", choices=EFFORTS, default="auto", help="auto is best on a GPU and fast on the CPU")
    add("--device", default="auto", help="where to quantize: auto, cpu, cuda, cuda:1, mps")
    add("--keep", action="append", default=[], metavar="REGEX", help="leave matching layers as they are")
    add("--include", action="append", default=[], metavar="REGEX", help="also quantize matching layers")
    add("--portable", action="store_true", help="store as INT8 the layers that stock ComfyUI runs slowly at 6 bits")
    add("--report", type=Path, metavar="FILE", help="write each layer's format and error as JSON")


def options_from(arguments: argparse.Namespace) -> Options:
    """Also refuses bad flags, before any work is done."""
    keep, include = "|".join(arguments.keep), "|".join(arguments.include)
    options = Options(arguments.group_size, arguments.effort, arguments.device, keep, include, arguments.portable)
    options.work_device()
    if arguments.report:
        if arguments.report.suffix.lower() != ".json":
            raise W6A8Error("a report is a .json file", "Change its name", file=arguments.report)
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
    return options


def write_report(arguments: argparse.Namespace, results: list[dict[str, Any]]) -> None:
    if arguments.report:
        arguments.report.write_text(json.dumps({"version": 1, "files": results}, indent=1), encoding="utf-8")
