"""What every source looks like to the pipeline: named tensors that are read on demand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ..formats import Format, Spec


@dataclass(frozen=True)
class Entry:
    spec: Spec
    read: Callable[[], Tensor]
    # Set on a dense weight that was decoded: the name of the format it came from.
    origin: str = ""
    # Set on a weight that was 6-bit before a patch changed it, so that it is rounded stochastically.
    patched: bool = False
    # False where the source knows that a 2-D weight is no Linear's, whatever its name suggests.
    linear: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> Entry:
        return cls(Spec(tuple(tensor.shape), tensor.dtype), lambda: tensor)


@dataclass(frozen=True)
class StoredLayer:
    """A layer that is quantized already and passes through. Its tensors and marker are among the source's."""

    format: Format
    shape: tuple[int, ...]


@dataclass
class Source:
    name: str  # for messages
    tensors: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    stored: dict[str, StoredLayer] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what the user should know before starting
    # True where ComfyUI's own reader gives these same tensors, so that a loader may map the file instead.
    native: bool = False

    def by_layer(self) -> dict[str, dict[str, Entry]]:
        """The tensors, grouped by their name up to its last dot."""
        layers: dict[str, dict[str, Entry]] = {}
        for key, entry in self.tensors.items():
            layer, _, name = key.rpartition(".")
            layers.setdefault(layer, {})[name] = entry
        return layers
