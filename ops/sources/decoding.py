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


def growth_note(count: int, origin: str, bits: float, new_bits: int) -> str:
    """What the user should know about `count` layers that were quantized before."""
    start = f"{count} layers are {origin} already"
    if bits < new_bits:
        change = f"At {new_bits} bits they become larger and slightly worse"
        smaller = ", and the format w4a8 one of about their size" if bits < 5 else ""
        return f"{start}. {change}; the BF16 original gives a better file{smaller}."
    if bits < new_bits + 1:
        return f"{start}. They become no smaller, and slightly worse; the BF16 original gives a better file."
    return f"{start}. Their error adds to that of {new_bits} bits; the BF16 original gives a slightly better file."
