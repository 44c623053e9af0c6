"""Inputs that several nodes share."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from comfy_api.latest import io

from ...ops.convert.load_cache import OFF, USUAL_LIMIT
from ...ops.errors import W6A8Error
from ...ops.planning.options import SETTINGS
from ...ops.sizes import parse_size

CATEGORY = "W6A8"
NONE = "(none)"
# Saved workflows hold widget values by position, so these have places of their own.
FIRST_SETTINGS = ("group_size", "effort", "keep", "include", "portable")


def setting_input(name: str, tooltip: str = "") -> Any:
    setting = SETTINGS[name]
    shared: dict[str, Any] = {
        "optional": True,
        "advanced": setting.is_advanced or None,
        "tooltip": tooltip or setting.help,
    }
    if setting.choices:
        return io.Combo.Input(name, list(map(str, setting.choices)), default=str(setting.default), **shared)
    kind: Any = {bool: io.Boolean, int: io.Int, str: io.String}[type(setting.default)]
    return kind.Input(name, default=setting.default, **shared)


def with_settings(*inputs: Any) -> list[Any]:
    """The inputs of a node that quantizes. A name stands for that setting, and those that are not placed go last."""
    placed = [setting_input(one) if isinstance(one, str) else one for one in inputs]
    shared = (name for name, setting in SETTINGS.items() if setting.is_on_all_nodes)
    return placed + [setting_input(name) for name in shared if all(one.id != name for one in placed)]


def loader_inputs(*inputs: Any, shown: Collection[str]) -> list[Any]:
    """As `with_settings`. All but the required inputs and those that are `shown` are one click away."""
    declared = with_settings(*inputs)
    for one in declared:
        one.advanced = (one.optional and one.id not in shown) or None
    return declared


def loader_format_input() -> Any:
    return setting_input(
        "format",
        "auto does what is best for this file on this card, and the node says what. int8 is the largest, fastest and "
        "most exact, w6a8 has 6 bits, and w4a8 is the smallest.",
    )


def cache_input() -> Any:
    return io.String.Input(
        "cache", default="", optional=True, advanced=True,
        tooltip="A model that is quantized while loading is kept on disk, so that the next start reads it at once. "
        f"Empty: up to {USUAL_LIMIT // 10**9} GB in all. Or give a size, such as 60GB, or off.",
    )  # fmt: skip


def cache_limit(cache: str) -> int | None:
    if not (text := cache.strip().lower()):
        return None
    return 0 if text in OFF else parse_size(cache, "cache size")


def budget_input() -> Any:
    return io.String.Input(
        "budget", default="", optional=True,
        tooltip="auto gives the least error that stays on this card. Or give a size, such as 11GB or 5.5bpw. Each "
        "layer then gets from 4 to 16 bits. Empty: one format throughout.",
    )  # fmt: skip


def output_size_input() -> Any:
    return io.String.Input(
        "output_size", default="", optional=True,
        tooltip="For fitting the card: the largest picture that you make, such as 1536x1024, or video, such as "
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
