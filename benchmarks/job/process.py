"""A ComfyUI in a process of its own, and the peak of its private RAM."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from testbed import ROOT, ballast

from .workflows import Workflow

_PATIENCE = 240  # seconds for one answer
_LOG_TAIL = 4000
_NOT_INHERITED = ("PYTORCH_CUDA_ALLOC_CONF", "COMFY_W6A8_LOAD_CACHE")  # ComfyUI and the pack choose their own


class Card(NamedTuple):
    """Bytes."""

    total: int
    free: int


class ComfyError(Exception):
    """Its text is the end of ComfyUI's log."""


class Process:
    """It imports ComfyUI at once, beside other work, and meets the pack only in `begin`."""

    def __init__(self, name: str, base: Path, environment: dict[str, str]) -> None:
        self.log, self.peak_ram = base / f"{name}.log", 0
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), "--base-directory", str(base)]
        command += ["--disable-api-nodes", "--database-url", "sqlite:///:memory:"]
        command += [] if torch.cuda.is_available() else ["--cpu"]
        inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        with self.log.open("w") as log:
            self._child = subprocess.Popen(
                command, cwd=base, env=inherited | environment, text=True,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            )  # fmt: skip

    def wait_for_imports(self) -> None:
        self._answer()

    def begin(self, with_pack: bool, card: Card) -> dict[str, Any]:
        """Returns how ComfyUI has started."""
        if torch.cuda.is_available():
            ballast.leave_free(card.free)
        threading.Thread(target=self._watch_ram, daemon=True).start()
        return self._ask("begin", str(ROOT) if with_pack else None, card.total)

    def run(self, workflow: Workflow, profiled: bool = False) -> dict[str, Any]:
        return self._ask("run", workflow, profiled)

    def end(self) -> None:
        """Lets it finish what it still writes."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=60)
        self.kill()

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()

    def _watch_ram(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._child.pid)
            while self._child.returncode is None:
                memory = process.memory_info()
                self.peak_ram = max(self.peak_ram, memory.rss - memory.shared)  # `shared` counts mapped files too
                time.sleep(0.01)

    def _ask(self, method: str, *arguments: object) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # the missing answer then says why
            print(json.dumps([method, arguments]), file=self._child.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        assert self._child.stdout
        watchdog = threading.Timer(_PATIENCE, self._child.kill)
        watchdog.start()
        try:
            line = self._child.stdout.readline()
        finally:
            watchdog.cancel()
        if not line:
            self.end()
            tail = self.log.read_text(encoding="utf-8", errors="replace")[-_LOG_TAIL:]
            raise ComfyError(f"{tail}\nComfyUI ended with code {self._child.returncode}.")
        return json.loads(line)
