"""Let calibration cut passes short. Newer ComfyUIs record a forward's allocations, and need it to run to its end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from comfy.cli_args import args


@contextlib.contextmanager
def without_memory_compiler() -> Iterator[None]:
    before = getattr(args, "disable_comfy_compiler", False)
    args.disable_comfy_compiler = True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before
