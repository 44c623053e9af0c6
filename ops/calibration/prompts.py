"""The image and video prompts that one-click calibration runs. They are model-written, one a line in prompts.txt."""

from __future__ import annotations

from pathlib import Path

_HELD_BACK = 8  # the last lines, which only check the result

_LINES = tuple(Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").splitlines())
CALIBRATION, HELD_BACK = _LINES[:-_HELD_BACK], _LINES[-_HELD_BACK:]
