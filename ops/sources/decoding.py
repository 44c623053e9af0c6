"""What the decoders of other tools' checkpoints share."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..errors import USE_ORIGINAL, W6A8Error
from ..formats import MARKER
from ..formats.decoding import LayerTensors
from .side_files import Scheme


def library(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional library."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise W6A8Error(
            f"{purpose} needs a library that is missing ({error})",
            f"With the Python that runs this, run: python -m pip install {package}",
        ) from None


@dataclass(kw_only=True)
class Layer(LayerTensors):
    """With the config of its checkpoint."""

    scheme: Scheme

    def config(self, method: str) -> dict[str, Any]:
        """The checkpoint's config, which must be one of `method`: the tensors alone leave their meaning open."""
        found = self.scheme.method
        if found == method:
            return self.scheme.config
        if found:
            raise self.unread_method()
        raise W6A8Error(
            f"it is packed, but its {MARKER} marker is missing and no config.json beside it has a quantization_config",
            "Put the model's config.json in the same folder, or convert the BF16 original",
        )

    def unread_method(self) -> W6A8Error:
        problem = f"it is packed by {self.scheme.method!r:.80} in a way that this pack does not read"
        return W6A8Error(problem, USE_ORIGINAL)
