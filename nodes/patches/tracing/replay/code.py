"""Find out which Python functions run in a block, outside its operations."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ....host.compat import PACKAGE
from .recording import NotRecordableError

Functions = dict[CodeType, dict[str, Any]]  # each with its globals

# Whatever these read by name is guarded.
_GUARDED = ("comfy.", "comfy_kitchen.", f"{PACKAGE}.", "torch.nn.modules.")
# These only pass their arguments on, or change nothing that an operation depends on.
_PURE = (
    "abc.", "collections.", "contextlib.", "einops.", "enum.", "functools.", "typing.", "torch._VF.",
    "torch._jit_internal.", "torch._library.custom_ops.", "torch._ops.", "torch._tensor.", "torch.autograd.grad_mode.",
    "torch.compiler.", "torch.functional.", "torch.nn.functional.", "torch.nn.modules.module.", "torch.nn.parameter.",
    "torch.overrides.", "torch.utils._contextlib.", "namedtuple_",
)  # fmt: skip
_PURE_IN_TORCH = ("is_tensor",)


class CodeWatcher:
    def __init__(self) -> None:
        self._seen: Functions = {}
        self._operation: FrameType | None = None  # that is running

    def run(self, call: Callable[[], Any]) -> Any:
        sys.setprofile(self._see)
        try:
            return call()
        finally:
            sys.setprofile(None)
            self._operation = None

    def _see(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._operation is not None:
            if frame is self._operation and event == "return":
                self._operation = None
        elif event == "call":
            if frame.f_code.co_name == "__torch_function__":
                self._operation = frame
            else:
                self._seen[frame.f_code] = frame.f_globals

    def guarded(self) -> Functions:
        """Any other code may have effects that a replay would lack, such as those of a stream or of autocast."""
        found = {}
        for code, namespace in self._seen.items():
            home = f"{namespace.get('__name__', '')}."
            if home.startswith(_PURE) or (home == "torch." and code.co_name in _PURE_IN_TORCH):
                continue
            if not home.startswith(_GUARDED):
                raise NotRecordableError(f"they call {home}{code.co_name}")
            found[code] = namespace
        return found
