"""What the user asks of a conversion. Flags, node inputs, the record and the cache's key follow from these fields."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch

from ..calibration.stats_file import CalibrationFile
from ..errors import W6A8Error
from ..formats import AUTO, TARGETS
from ..quantize.quantizer import EFFORTS
from ..sizes import BitsPerWeight, Budget


class Setting(NamedTuple):
    """An option that is a flag of the converter and an input of the nodes, under its own name."""

    default: Any
    help: str
    choices: Sequence[Any] = ()
    is_pattern: bool = False  # a regular expression, whose flag may be repeated
    is_advanced: bool = True
    is_on_all_nodes: bool = True  # else only on those that name it


def _setting(default: Any, help: str, **rest: Any) -> Any:
    """A new default must give the result of before: a file whose record lacks the setting counts as made with it."""
    return field(default=default, metadata={"setting": Setting(default, help, **rest)})


def _check(name: str, setting: Setting, value: Any) -> None:
    if setting.choices and value not in setting.choices:
        remedy = f"Use one of {', '.join(map(str, setting.choices))}"
        raise W6A8Error(f"there is no {name.replace('_', ' ')} {value!r}", remedy)
    if setting.is_pattern:
        try:
            re.compile(value)
        except re.error as error:
            problem = f"the {name} pattern {value!r} is not a regular expression ({error})"
            raise W6A8Error(problem, r"Write .* for any text and \. for a dot") from None


@dataclass(frozen=True)
class Options:
    group_size: int = _setting(
        16,
        "Weights per scale. 16 has the least error; 32 and 64 are 4% and 6% smaller.",
        choices=tuple(TARGETS[AUTO].typical_errors),
    )
    effort: str = _setting(
        "auto", "How hard to search for scales. auto is best on a GPU and fast on the CPU.", choices=EFFORTS
    )
    device: str = "auto"
    keep: str = _setting("", "A regular expression. Layers whose names match stay as they are.", is_pattern=True)
    include: str = _setting(
        "",
        "A regular expression. Layers whose names match are quantized although they are usually kept.",
        is_pattern=True,
    )
    portable: bool = _setting(
        False, "Store as INT8 the layers that ComfyUI without this pack runs slowly at fewer bits."
    )
    budget: Budget | None = None  # the most that the file may take. It overrides `group_size`
    calibration: tuple[CalibrationFile, ...] = ()  # one for each network that was recorded
    untouched: frozenset[str] = frozenset()  # layers that a loader has chosen to leave as they are stored
    in_loader: bool = False  # the result stays on this machine, so a budget may use formats that only the pack loads
    format: str = _setting(
        AUTO,
        "auto gives 6 bits, and leaves a W6A8 model or one made by this pack as it is. int8 is the largest, fastest "
        "and most exact, and leaves an INT8 convrot or W4A8 model as it is. w4a8 is the smallest. w5a8 has 5 bits, "
        "which only this pack loads; with a budget, it lets the budget use them.",
        choices=tuple(TARGETS),
        is_advanced=False,
    )
    calibrate: bool = _setting(
        False,
        "Run the model briefly before quantizing it, for less error at the same size. It needs no prompt, and takes "
        "a few minutes on a GPU, once.",
        is_advanced=False,
        is_on_all_nodes=False,
    )

    def __post_init__(self) -> None:
        for name, setting in SETTINGS.items():
            _check(name, setting, getattr(self, name))
        if self.format != AUTO and TARGETS[self.format].loads_in_stock and self.budget is not None:
            problem = f"a budget chooses each layer's format, so it cannot go with the format {self.format}"
            raise W6A8Error(problem, "Leave the format at auto, or give no budget")

    @classmethod
    def from_inputs(cls, **inputs: Any) -> Options:
        """A node gives each choice as text."""
        typed = {name: type(SETTINGS[name].default)(inputs[name]) for name in SETTINGS.keys() & inputs.keys()}
        return cls(**inputs | typed)

    def recorded(self) -> dict[str, Any]:
        """Those that decide the result, for its header. Calibration files are recorded by their content."""
        left_out = ("device", "calibration", "untouched", "in_loader")
        named = {name: value for name, value in vars(self).items() if name not in left_out}
        return named | ({"budget": str(self.budget)} if isinstance(self.budget, BitsPerWeight) else {})

    def match(self, recorded: Mapping[str, Any]) -> bool:
        """Whether a file with this record was made with these options. One that it does not name had its default."""
        return bool(recorded) and Options().recorded() | dict(recorded) == self.recorded()

    def work_device(self) -> torch.device:
        if self.device == "auto":
            return (
                torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
            )
        try:
            return torch.empty(0, device=self.device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise W6A8Error(f"torch cannot use device {self.device!r} ({reason})", "Use auto, cpu or cuda") from None


SETTINGS: dict[str, Setting] = {one.name: one.metadata["setting"] for one in fields(Options) if one.metadata}
