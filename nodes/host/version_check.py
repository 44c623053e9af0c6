"""The versions that the pack runs in. This imports nothing from ComfyUI, so that it works in any of them."""

from __future__ import annotations

import importlib.metadata
import re

OLDEST = {"ComfyUI": (0, 33), "comfy-kitchen": (0, 2, 31), "torch": (2, 7)}  # ComfyUI 0.33 asks for that torch too


def installed(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def complaint(versions: dict[str, str]) -> str | None:
    """What to tell the user, if one of `versions`, or the torch that is installed, is too old."""
    for name, oldest in OLDEST.items():
        found = versions.get(name) or installed(name)
        if found and _numbers(found) < oldest:
            remedy = "Install a newer torch" if name == "torch" else "Update ComfyUI together with its requirements"
            needed = ".".join(map(str, oldest))
            return f"comfy-w6a8 needs {name} {needed} or later and found {found}, so it is not loaded. {remedy}."
    return None
