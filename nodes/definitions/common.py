"""Inputs that several nodes share."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ...ops.errors import W6A8Error
from ...ops.formats import AUTO, TARGETS
from ...ops.quantize.quantizer import EFFORTS, GROUP_SIZES

CATEGORY = "W6A8"
NONE = "(none)"


def quantize_inputs() -> list[Any]:
    def text(name: str, tooltip: str) -> Any:
        return io.String.Input(name, default="", optional=True, advanced=True, tooltip=tooltip)

    return [
        io.Combo.Input(
            "group_size", [str(size) for size in GROUP_SIZES], default="16", optional=True, advanced=True,
            tooltip="Weights per scale. 16 has the least error; 32 and 64 are 4% and 6% smaller.",
        ),
        io.Combo.Input(
            "effort", list(EFFORTS), default="auto", optional=True, advanced=True,
            tooltip="How hard to search for scales. auto is best on a GPU and fast on the CPU.",
        ),
        text("keep", "A regular expression. Layers whose names match stay as they are."),
        text("include", "A regular expression. Layers whose names match are quantized although they are usually kept."),
        io.Boolean.Input(
            "portable", default=False, optional=True, advanced=True,
            tooltip="Store as INT8 the layers that ComfyUI without this pack runs slowly at fewer bits.",
        ),
    ]  # fmt: skip


def format_input() -> Any:
    return io.Combo.Input(
        "format", list(TARGETS), default=AUTO, optional=True,
        tooltip="auto gives 6 bits, and leaves a W6A8 model or one made by this pack as it is. int8 is the largest, "
        "fastest and most exact, and leaves an INT8 convrot or W4A8 model as it is. w4a8 is the smallest.",
    )  # fmt: skip


def budget_input() -> Any:
    return io.String.Input(
        "budget", default="", optional=True,
        tooltip="auto gives the least error that stays on this card. Or give a size, such as 11GB. Each layer then "
        "gets from 4 to 16 bits. Empty: one format throughout.",
    )  # fmt: skip


def output_size_input() -> Any:
    return io.String.Input(
        "output_size", default="", optional=True,
        tooltip="For the budget auto: the largest picture that you make, such as 1536x1024, or video, such as "
        "1280x720x81 for 81 frames. Empty: 1024x1024, or 832x480x81 for a video model.",
    )  # fmt: skip


def weight_only_input() -> Any:
    return io.Boolean.Input(
        "weight_only", default=False, optional=True, advanced=True,
        tooltip="Keep activations in full precision: slower, and slightly closer to the original.",
    )  # fmt: skip


def after_input(tooltip: str) -> Any:
    return io.AnyType.Input("after", optional=True, tooltip=tooltip)


def require_input(title: str, model: Any, clip: Any) -> None:
    if model is None and clip is None:
        raise W6A8Error(f"{title} has no input", "Connect a model or a text encoder")
