"""The oldest ComfyUI that the pack runs in. This imports nothing from it, so that it works in any version."""

from __future__ import annotations

import importlib.metadata
import re

OLDEST = {"ComfyUI": (0, 33), "comfy-kitchen": (0, 2, 31)}


def installed(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def complaint(versions: dict[str, str]) -> str | None:
    """What to tell the user, if one of `versions` is too old."""
    for name, oldest in OLDEST.items():
        if tuple(map(int, re.findall(r"\d+", versions[name]))) < oldest:
            return (
                f"comfy-w6a8 needs {name} {'.'.join(map(str, oldest))} or later and found {versions[name]}, so its "
                "nodes are not loaded. Update ComfyUI together with its requirements."
            )
    return None
