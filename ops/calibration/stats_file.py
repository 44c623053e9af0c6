"""The calibration file: what was recorded of one network, and whether a model is that network."""

from __future__ import annotations

import contextlib
import json
import os
import statistics
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..errors import W6A8Error
from ..files import safetensors_io
from ..formats import Spec
from ..layer_names import Shapes, match_layers
from ..quantize import hessian

KEY = "comfy_w6a8_calibration"
VERSION = 1
PROBE_ROWS = 4
_RECORD = "Record it again with the Calibrate node"
# Quantizing, a LoRA or a finetune leave a weight's direction nearly as it was. Other training leaves none of it.
SAME_WEIGHTS = 0.8
# Many times what a layer needs. Past these, only a run that repeats as a whole is known, and the file stays small.
REMEMBERED_ROWS = 4096
_LARGEST_COST = 1e100  # so that sums of them stay finite


@dataclass(frozen=True)
class CalibrationFile:
    """A file as it is at one moment, so that options which name it differ once it has grown."""

    path: str
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> CalibrationFile:
        if not path.is_file():
            raise W6A8Error("there is no such calibration file", "Record one with the Calibrate node", file=path)
        status = path.stat()
        return cls(str(path.resolve()), status.st_size, status.st_mtime_ns)

    def require_current(self) -> None:
        with contextlib.suppress(OSError):
            status = os.stat(self.path)
            if (status.st_size, status.st_mtime_ns) == (self.size, self.modified):
                return
        raise W6A8Error("it changed while it was in use", "Let the recording end first", file=self.path)


def probe(weight: Tensor) -> Tensor:
    """A corner of a dense weight, by which the model is recognised."""
    return weight[:PROBE_ROWS, :256].to("cpu", torch.float32, copy=True)


@cache
def _upper(width: int, device: torch.device) -> Tensor:
    row, column = torch.triu_indices(width, width, 1)
    return (row * width + column).to(device)


def _specs(layer: str, columns: int) -> dict[str, Spec]:
    width = hessian.block_width(columns) or 1
    return {
        f"{layer}.rms": Spec((columns // width, width), torch.float32),
        f"{layer}.correlation": Spec((columns // width, width * (width - 1) // 2), torch.float16),
    }


def _pack(blocks: Tensor) -> tuple[Tensor, Tensor]:
    # Channels differ in size by more than 16 bits can span, but their correlations do not.
    rms = blocks.diagonal(dim1=1, dim2=2).sqrt()
    inverse = torch.where(rms > 0, 1 / rms, 0)
    correlation = (blocks * inverse[:, :, None]).mul_(inverse[:, None]).flatten(1)
    return rms, correlation.index_select(1, _upper(blocks.shape[1], blocks.device)).half()


def _unpack(rms: Tensor, correlation: Tensor) -> Tensor:
    count, width = rms.shape
    upper = rms.new_zeros(count, width * width)
    upper[:, _upper(width, rms.device)] = correlation.float()  # Apple GPUs lack index_copy_ in torch 2.7
    blocks = upper.view(count, width, width) + upper.view(count, width, width).mT
    blocks.diagonal(dim1=1, dim2=2).fill_(1)
    return blocks.mul_(rms[:, :, None]).mul_(rms[:, None])


def _cost(value: float) -> float:
    if not 0 <= value < _LARGEST_COST:
        raise ValueError(value)
    return float(value)


def _nothing_seen() -> Tensor:
    return torch.empty(0, dtype=torch.int64)


class Statistics:
    """An open calibration file. Tensors are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, CalibrationFile.at(path)
        self._tensors, metadata = safetensors_io.read_header(path)
        if KEY not in metadata:
            raise W6A8Error("this is not a calibration file", "Use one that the Calibrate node wrote", file=path)
        try:
            about = json.loads(metadata[KEY])
            version = about["version"]
            if version == VERSION:
                self.runs = int(about["runs"])
                self.shapes = {layer: (int(n), int(k)) for layer, (n, k, _) in about["layers"].items()}
                self.rows = {layer: int(rows) for layer, (_, _, rows) in about["layers"].items()}
                self.sensitivities = {layer: _cost(value) for layer, value in about.get("sensitivities", {}).items()}
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise W6A8Error("its list of layers is damaged", _RECORD, file=path) from None
        if version != VERSION:
            problem = f"it is a calibration file of version {version}, and this pack reads version {VERSION}"
            raise W6A8Error(problem, "Update the pack, or record it again", file=path)
        for layer, (_, columns) in self.shapes.items():
            if any(self._tensors.get(name, [None])[0] != spec for name, spec in _specs(layer, columns).items()):
                raise W6A8Error("its statistics are missing or have the wrong shape", _RECORD, file=path, layer=layer)

    def _read(self, name: str) -> Tensor:
        self.file.require_current()
        return safetensors_io.read_tensor(self.path, *self._tensors[name])

    def hessian(self, layer: str, device: torch.device) -> Tensor:
        rms, correlation = (self._read(name).to(device) for name in _specs(layer, self.shapes[layer][1]))
        if not (rms.isfinite().all() & (correlation.abs() <= 1.01).all()):
            raise W6A8Error("its statistics are damaged", _RECORD, file=self.path, layer=layer)
        return _unpack(rms, correlation)

    def probes(self) -> dict[str, Tensor]:
        return {name.removesuffix(".probe"): self._read(name) for name in self._tensors if name.endswith(".probe")}

    def seen(self, layer: str) -> Tensor:
        """The hashes of what the layer has recorded. A file need not hold any."""
        if (name := f"{layer}.seen") not in self._tensors:
            return _nothing_seen()
        hashes = self._read(name)
        if hashes.dtype != torch.int64 or hashes.dim() != 1:
            raise W6A8Error("its statistics are damaged", _RECORD, file=self.path, layer=layer)
        return hashes

    def match(self, shapes: Shapes, probe_of: Callable[[str], Tensor | None]) -> dict[str, str]:
        """The recorded name of each layer of a model. Refuses a model that is not the recorded one."""
        names, remedy = match_layers(self.shapes, shapes), "Record this model under a name of its own"
        if 2 * len(names) <= len(self.shapes):
            problem = f"it was recorded on another model: {len(names)} of its {len(self.shapes)} layers fit this one"
            raise W6A8Error(problem, remedy, file=self.path)
        likeness = []
        for layer, then in self.probes().items():
            now = probe_of(names[layer]) if layer in names else None
            if now is not None and now.shape == then.shape and then.any():
                likeness.append(float(torch.cosine_similarity(now.flatten(), then.float().flatten(), dim=0)))
        if likeness and statistics.median(likeness) < SAME_WEIGHTS:
            problem = "it was recorded on another model, which has the same layers but other weights"
            raise W6A8Error(problem, remedy, file=self.path)
        return {layer: recorded for recorded, layer in names.items()}


def count_new(hashes: Tensor, seen: Tensor) -> tuple[int, Tensor]:
    """How many of one run's distinct `hashes` are not among `seen`, and what has been seen after that run."""
    of_run = hashes.sum(dim=0, keepdim=True) + len(hashes)
    new = hashes[~torch.isin(hashes, seen)]
    if not len(new) or torch.isin(of_run, seen):
        return 0, seen
    room = max(REMEMBERED_ROWS - len(seen), 0)
    return len(new), torch.cat([seen, new[:room], of_run])


def add_run(
    path: Path,
    shapes: Shapes,
    probes: Mapping[str, Tensor],
    sums: Mapping[str, Tensor],
    rows: Mapping[str, int],
    hashes: Mapping[str, Tensor] | None = None,
    sensitivities: Mapping[str, float] | None = None,
) -> bool:
    """Add one run's sums of x xᵀ, over so many rows each, to the file at `path`. It is whole at every moment.

    With the `hashes` of those rows, only the new ones count. Returns False, and leaves the file, if there are none.
    `sensitivities` are those of `sensitivity.measure`. Without them, the file keeps the ones that it has.
    """
    earlier = Statistics(path) if path.exists() else None
    before: dict[str, int] = {}
    if earlier:
        before = {
            name: earlier.rows[name] for layer, name in earlier.match(shapes, probes.get).items() if layer == name
        }
    new = dict(rows)
    seen = {layer: earlier.seen(layer) for layer in before} if earlier else {}
    for layer, distinct in (hashes or {}).items():
        new[layer], seen[layer] = count_new(distinct, seen.get(layer, _nothing_seen()))
    if not any(new.values()):
        return False

    totals = {layer: before.get(layer, 0) + new.get(layer, 0) for layer in (*before, *rows)}
    extras = {f"{layer}.probe": corner for layer, corner in probes.items()}
    extras |= {f"{layer}.seen": known for layer, known in seen.items() if len(known)}
    specs = {name: spec for layer in totals for name, spec in _specs(layer, shapes[layer][1]).items()}
    specs |= {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in extras.items()}

    def tensors() -> Generator[tuple[str, Tensor]]:
        yield from extras.items()
        for layer, count in totals.items():
            weight = new[layer] / rows[layer] / count if layer in rows else 0.0
            mean = sums[layer] * weight
            if earlier and layer in before:
                mean.add_(earlier.hessian(layer, mean.device), alpha=before[layer] / count)
            yield from zip(_specs(layer, shapes[layer][1]), (part.cpu() for part in _pack(mean)), strict=True)

    layers = {layer: [*shapes[layer], count] for layer, count in totals.items()}
    about = {"version": VERSION, "runs": 1 + (earlier.runs if earlier else 0), "layers": layers}
    if measured := sensitivities or (earlier and earlier.sensitivities):
        about["sensitivities"] = dict(measured)
    safetensors_io.write_behind(path, specs, {KEY: json.dumps(about)}, tensors(), ahead=8)
    return True
