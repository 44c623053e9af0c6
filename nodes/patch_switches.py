"""Every change to ComfyUI's behaviour, and the switch that turns it off.

Each acts on the pack's own models only. This imports nothing from ComfyUI, so that `--doctor` can list them.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from ..kernels.log import warn_once

SWITCH = "COMFY_W6A8_DISABLE_PATCHES"  # names with commas between them, or "all"


class Patch(NamedTuple):
    change: str
    why: str


# By the name of the module.
PATCHES = {
    "model_patcher": Patch(
        "The model's patcher runs LoRAs as branches, and merges, hooks and saves packed weights itself",
        "ComfyUI would round each LoRA into the weights, at every step for an offloaded layer",
    ),
    "linear_input_act": Patch(
        "comfy.ops.linear_input_act hands the pack's layers their activation, and calls recorded layers as modules",
        "ComfyUI fuses the activation for its own layouts only, and then never calls the module",
    ),
    "combined_linear": Patch(
        "A CombinedLinear of the pack's layers runs them together, each with its LoRA's branch",
        "Newer versions of ComfyUI join only their own layers, and only their bare weights",
    ),
    "generation": Patch(
        "Text generation checks and times the kernels for its dtype before its first block",
        "It runs in another dtype than encoding, and newer versions of ComfyUI record what a block allocates",
    ),
    "fused_blocks": Patch(
        "Transformer blocks run their norms, modulation, activations, gates and RoPE inside the pack's kernels",
        "Apart, these take as long as the matrix products",
    ),
    "traced_blocks": Patch(
        "Part of fused_blocks: a block's own code is watched as it runs, and what patterns match goes to the kernels",
        "Most models have no hand-written block",
    ),
    "replayed_blocks": Patch(
        "Part of traced_blocks: a call that differs from a recorded one only in its tensors skips the block's code",
        "A fast card would wait for that code and for the trace",
    ),
    "written_blocks": Patch(
        "Part of fused_blocks: the blocks of some families run in a hand-written form, and are not traced",
        "That takes less CPU time",
    ),
    "attention": Patch(
        "Attention runs on the fastest installed kernel, where the model's node asks for that",
        "ComfyUI picks one kernel at start-up, without timing it",
    ),
    "sdpa_flags": Patch(
        "Part of attention: during a pass, ComfyUI switches torch's attention kernels by a quicker function",
        "Torch's own takes more CPU time than the call of attention does",
    ),
    "pins": Patch(
        "Layers that were quantized into RAM are pinned where they are",
        "Dynamic VRAM would keep a pinned copy of each, which doubles their RAM",
    ),
    "qk_norm": Patch(
        "The RMSNorm of attention heads runs on the pack's kernel",
        "Torch's kernel is slow on many short rows",
    ),
    "rope_table": Patch(
        "The table of RoPE rotations is made for all axes at once",
        "ComfyUI makes it axis by axis at every step, while the GPU waits",
    ),
    "format_names": Patch(
        "ComfyUI's table of formats gets a row for 3 bits and one for 5, under names that no file has",
        "From 0.38 on, it refuses a layer whose width is not that of its format",
    ),
    "short_passes": Patch(
        "ComfyUI's memory compiler is off while calibration sweeps the timestep",
        "The sweep cuts each pass short, and the compiler needs it to run to its end",
    ),
    "casts": Patch(
        "Dense layers in the model's dtype, and packed weights that are still on the card, are not cast",
        "ComfyUI casts every layer of a quantized model, which costs CPU time",
    ),
}

_unfit: dict[str, str] = {}  # patches that do not fit this ComfyUI, with the cause


def switch_off(name: str, cause: str) -> None:
    _unfit[name] = cause
    warn_of_unfit()


def warn_of_unfit() -> None:
    for name, cause in _unfit.items():
        cost = "LoRAs add noise" if name == "model_patcher" else "may be slower"
        warn_once(f"the patch {name} is off, because {cause}. Models still run, but {cost}. Update the pack.")


def why_off(name: str) -> str:
    """Empty if the patch is on."""
    listed = set(re.findall(r"[\w-]+", os.environ.get(SWITCH, "").lower().replace("-", "_")))
    for unknown in sorted(listed - {*PATCHES, "all"}):
        warn_once(f"{SWITCH} names {unknown!r}, which is no patch. Use all, or some of: {', '.join(PATCHES)}.")
    return f"{SWITCH} names it" if listed & {name, "all"} else _unfit.get(name, "")


def is_on(name: str) -> bool:
    return name not in _left_out and not why_off(name)


_left_out: list[str] = []


@contextlib.contextmanager
def left_out(name: str) -> Iterator[None]:
    """Around the building of a model that has no use for this patch."""
    _left_out.append(name)
    try:
        yield
    finally:
        _left_out.remove(name)
