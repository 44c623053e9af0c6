"""What every source looks like to the pipeline: named tensors that are read on demand."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..errors import Note, W6A8Error
from ..files.integrity import file_state
from ..files.record import Record
from ..files.safetensors_io import check_tensor_count
from ..formats import MARKER, Entry, Format

Item = TypeVar("Item")


@dataclass(frozen=True)
class StoredLayer:
    """A layer that passes through in the format it has. Its tensors and marker are among the source's."""

    format: Format
    shape: tuple[int, ...]


@dataclass
class Source:
    name: str  # for messages
    tensors: dict[str, Entry]
    metadata: dict[str, str] = field(default_factory=dict)
    stored: dict[str, StoredLayer] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)  # what the user should know before starting
    files: list[Path] = field(default_factory=list)  # all that it is read from
    states: dict[Path, tuple[int, ...] | None] = field(default_factory=dict)  # of those files, before they were read
    origin_bits: dict[str, float] = field(default_factory=dict)  # a weight, for each `Entry.origin` of its files
    mislabelled: int = 0  # layers of 3, 5 or 6 bits that the file calls 4-bit
    merged_patches: int = 0  # tensors of a loaded model that LoRAs or merges change
    finished: bool = False  # see `finished.is_finished`
    file_name: str = ""  # of the model as one file, where that is known
    record: Record | None = None  # of how this pack made it

    @property
    def native(self) -> bool:
        """Whether ComfyUI's own reader gives these same tensors, markers apart."""
        unchanged = (entry.place == (self.files[0], name) for name, entry in self.tensors.items() if MARKER not in name)
        return len(self.files) == 1 and all(unchanged)

    @property
    def is_quantized(self) -> bool:
        """Whether it has layers that ComfyUI can load in fewer than 16 bits."""
        return bool(self.stored) or any(entry.as_stored for entry in self.tensors.values())

    def bits_of(self, weight: Entry) -> float | None:
        """That it had in its file, if it was decoded."""
        return self.origin_bits.get(weight.origin)

    def add_file(self, path: Path) -> None:
        """Call it before the file is read."""
        self.files.append(path)
        self.states[path] = file_state(path)

    def require_unchanged(self) -> None:
        if changed := next((path for path, state in self.states.items() if file_state(path) != state), None):
            remedy = "Let whatever writes it finish, then start again"
            raise W6A8Error("it was changed or replaced while it was read", remedy, file=changed)

    def add(self, name: str, entry: Entry) -> None:
        if self.tensors.setdefault(name, entry) is not entry:
            raise W6A8Error(f"it holds {name} twice", "Download all of its files from the same version of the model")
        check_tensor_count(len(self.tensors))

    def unpack_layer(self, layer: str, parts: Iterable[str], weight: Entry) -> None:
        """Put a dense weight in place of the parts of a packed layer. Its bias stays."""
        for part in parts:
            if part != "bias":
                del self.tensors[f"{layer}.{part}"]
        self.tensors[f"{layer}.weight"] = weight

    def by_layer(self) -> dict[str, dict[str, Entry]]:
        return group_by_layer(self.tensors.items())

    def layer_bytes(self) -> dict[str, int]:
        """What each layer takes as it is stored, without its bias."""
        return {
            layer: sum(entry.source_bytes for part, entry in parts.items() if part != "bias")
            for layer, parts in self.by_layer().items()
        }


def group_by_layer(named: Iterable[tuple[str, Item]]) -> dict[str, dict[str, Item]]:
    """Tensors or entries, grouped by their name up to its last dot."""
    layers: dict[str, dict[str, Item]] = {}
    for key, item in named:
        layer, _, name = key.rpartition(".")
        layers.setdefault(layer, {})[name] = item
    return layers
