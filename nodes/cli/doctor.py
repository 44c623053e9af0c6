"""`--doctor`: what a bug report needs to say about this machine."""

from __future__ import annotations

import importlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ...kernels import cache, dispatch
from ...kernels.log import cause
from ...kernels.types import DispatchKey
from .. import patch_switches
from ..host.version_check import installed

_ROOT = Path(__file__).resolve().parents[2]
_COMFYUI = _ROOT.parent.parent  # if the pack is in custom_nodes


def _version_in(path: Path) -> str | None:
    match = path.exists() and re.search(r'^_*version_* = "(.+)"', path.read_text(encoding="utf-8"), re.MULTILINE)
    return match[1] if match else None


def _backends(key: DispatchKey) -> Iterator[str]:
    """This checks and tunes the kernels, as a first run does."""
    ranking, declined, _ = dispatch.route(key, "")
    for backend in dispatch.BACKENDS:
        if backend in declined:
            yield f"{backend}: unavailable: {declined[backend]}"
        yield from (f"{name}: works" for name in ranking.kernels if name.startswith(backend))
        yield from (f"{name}: rejected: {why}" for name, why in ranking.rejected.items() if name.startswith(backend))
    chosen = (f"{name} for {rows} row{'s' * (rows > 1)}" for rows, name in ranking.winners(key).items())
    yield "Chosen: eager, which is slow" if list(ranking.kernels) == ["eager"] else f"Chosen: {', '.join(chosen)}"


def _failure_to_import(error: Exception) -> str:
    return f"importing it failed ({type(error).__name__}: {cause(error)})"


def import_comfyui(device: torch.device) -> str:
    """The one around the pack, to work on `device`. Returns why that failed."""
    if "comfy.ops" in sys.modules:
        return ""
    if not (_COMFYUI / "comfyui_version.py").exists():
        return "there is none around this copy of the pack"
    try:
        sys.path.insert(0, str(_COMFYUI))
        importlib.import_module("comfy.cli_args").args.cpu = device.type == "cpu"
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        importlib.import_module("comfy.sd")
    except Exception as error:  # this may be another Python than ComfyUI's
        return _failure_to_import(error)
    return ""


def _check_patches(device: torch.device) -> str:
    """As ComfyUI's start does. Returns why that failed."""
    if failure := import_comfyui(device):
        return failure
    try:
        importlib.import_module("..patches.targets", __package__).switch_off_misfits()
    except Exception as error:
        return _failure_to_import(error)
    return ""


def _patches(device: torch.device) -> Iterator[str]:
    yield f"Patches of ComfyUI, which {patch_switches.SWITCH} turns off:"
    if failure := _check_patches(device):
        yield f"  They were not checked against ComfyUI, because {failure}."
    for name, patch in patch_switches.PATCHES.items():
        state = f"off, because {why}" if (why := patch_switches.why_off(name)) else "on"
        yield f"  {name}: {state}. {patch.change}. {patch.why}."


def versions() -> Iterator[str]:
    comfyui = getattr(sys.modules.get("comfyui_version"), "__version__", None)
    comfyui = comfyui or _version_in(_COMFYUI / "comfyui_version.py")
    yield f"comfy-w6a8: {_version_in(_ROOT / 'pyproject.toml') or installed('comfy-w6a8')}"
    yield f"ComfyUI: {comfyui or 'not around this copy of the pack'}"
    yield f"Python: {platform.python_version()} on {platform.platform()}"
    yield f"torch: {torch.__version__}, CUDA {torch.version.cuda}, ROCm {torch.version.hip}"
    yield f"comfy-kitchen: {installed('comfy-kitchen')}"
    yield f"Triton: {installed('triton') or installed('triton-windows') or 'not installed'}"


def card(device: torch.device) -> str:
    if device.type != "cuda":
        return f"Card: {'none' if device.type == 'cpu' else device.type}"
    found = torch.cuda.get_device_properties(device)
    return f"Card: {found.name}, sm_{found.major}{found.minor}, {found.total_memory / 2**30:.1f} GiB"


def usual_dtype(device: torch.device) -> torch.dtype:
    """BF16, or FP16 where a card would emulate that: before the RTX 30, on RDNA 1 and 2, and on older Macs."""
    if device.type != "cuda":
        return torch.float16 if device.type == "mps" else torch.bfloat16
    major, _ = torch.cuda.get_device_capability(device)
    return torch.float16 if major < 8 or (torch.version.hip and major == 10) else torch.bfloat16


def lines(device: torch.device) -> Iterator[str]:
    yield from versions()
    yield f"Kernel cache: {cache.folder()}"
    yield f"COMFY_W6A8_BACKEND: {os.environ.get('COMFY_W6A8_BACKEND') or 'not set'}"
    yield from _patches(device)
    yield card(device)
    dtype = usual_dtype(device)
    yield f"Backends on {device}, for {str(dtype).removeprefix('torch.')}:"
    yield from (f"  {line}" for line in _backends(DispatchKey(device, dtype)))
