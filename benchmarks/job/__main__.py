"""The whole job in new ComfyUI processes, with the stock loaders and with the pack's. Random weights. Linux only."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from testbed import comfyui

from ..timing import machine
from . import files
from .parts import PARTS, Setup
from .process import ComfyError
from .tables import SIDES


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="of flux and wan; a later start needs the first")
    add("--card", type=float, default=12, metavar="GiB", help="the total VRAM that ComfyUI is told")
    add("--free", type=float, default=11, metavar="GB", help="the VRAM that ballast leaves")
    add("--folder", type=Path, help="keep the source files here, and use those that are here already")
    add("--small", action="store_true", help="tiny models, for a CPU; the figures mean nothing")
    add("--profile", choices=("first", "next"), help="cProfile the pack's first picture, which slows it, or a third")
    add("--json", type=Path, help="write every figure here, after each part")
    add("--logs", type=Path, metavar="FOLDER", help="keep ComfyUI's log of each start here")
    flags = parser.parse_args()

    asked = {*flags.sides, "first"} if set(flags.sides) != {"stock"} else {"stock"}
    flags.sides = [side for side in SIDES if side in asked]
    if not flags.small and not torch.cuda.is_available():
        parser.error("the real size needs a CUDA GPU; try --small")
    if flags.free * 1e9 > flags.card * 2**30:
        parser.error("--free is more than --card")
    if flags.logs:
        flags.logs.mkdir(parents=True, exist_ok=True)
    return flags


def main() -> int:
    flags = _parse()
    comfyui.start()
    print(f"{machine()}\n", flush=True)

    results: dict[str, Any] = {}
    failed = False
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        if flags.small:
            files.copy_comfy_with_small_t5(Path(scratch))
        for name in flags.parts:
            began = time.perf_counter()
            try:
                results[name] = PARTS[name](Setup(flags, Path(scratch)))
                failed |= any(isinstance(side, dict) and "failure" in side for side in results[name].values())
            except ComfyError as error:
                print(f"{name} failed: {error}\n")
                failed = True
            print(f"{name} took {time.perf_counter() - began:.0f} s\n", flush=True)
            if flags.json:
                flags.json.write_text(json.dumps({"machine": machine(), **results}), encoding="utf-8")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
