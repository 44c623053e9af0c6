"""What the user asks of a conversion."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from ..calibration.stats_file import CalibrationFile
from ..errors import W6A8Error
from ..formats import AUTO, TARGETS
from ..quantize.quantizer import GROUP_SIZES, resolve_effort


@dataclass(frozen=True)
class Options:
    group_size: int = 16
    effort: str = "auto"
    device: str = "auto"
    keep: str = ""
    include: str = ""
    portable: bool = False
    budget: int | None = None  # the most bytes that the file may have. It overrides `group_size`
    calibration: tuple[CalibrationFile, ...] = ()  # one for each network that was recorded
    format: str = AUTO  # one of TARGETS

    def __post_init__(self) -> None:
        if self.group_size not in GROUP_SIZES:
            raise W6A8Error(f"the pack does not write group size {self.group_size}", "Use 16, 32 or 64")
        if self.format not in TARGETS:
            raise W6A8Error(f"there is no format {self.format!r}", f"Use one of {', '.join(TARGETS)}")
        if self.format != AUTO and self.budget is not None:
            problem = f"a budget chooses each layer's format, so it cannot go with the format {self.format}"
            raise W6A8Error(problem, "Leave the format at auto, or give no budget")
        resolve_effort(self.effort, torch.device("cpu"))
        for name, pattern in (("keep", self.keep), ("include", self.include)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise W6A8Error(
                    f"the {name} pattern {pattern!r} is not a regular expression ({error})",
                    r"Write .* for any text and \. for a dot",
                ) from None

    def recorded(self) -> dict[str, Any]:
        """Those that decide the result, for its header. Calibration files are recorded by their content."""
        return {name: value for name, value in vars(self).items() if name not in ("device", "calibration")}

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
