"""What a loaded network's file said of it: the types that its tensors had there, its header and its record."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...ops.errors import W6A8Error
from ...ops.files import record, safetensors_io
from ...ops.formats import Spec
from ...ops.layer_names import match_layers
from ...ops.planning.plan import LayerPlan

Fact = TypeVar("Fact")
HEADER = "w6a8_header"  # the attachment that holds an `Origin` for each file of a model


@dataclass(frozen=True)
class Origin:
    """The header of a file, or of the one that Save would write of a network that was quantized in this workflow."""

    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)  # its `config` decides the architecture of LTX and Wan
    specs: dict[str, Spec] = field(default_factory=dict)
    made: record.Record | None = None
    chosen: bool = False  # a quantize node chose its formats, even if it left every layer as it was
    whole: bool = True  # the network is all of the file
    path: Path | None = None  # of the file that the network was read from
    # If it was planned in this workflow: what was chosen for each layer, and the bytes that it took before.
    layers: dict[str, tuple[LayerPlan, int]] = field(default_factory=dict)


def _read(path: Path) -> Origin:
    origin = Origin(path.name)
    with contextlib.suppress(W6A8Error, OSError):  # a .ckpt has no header, and a record may be damaged
        header = safetensors_io.read_header(path)
        origin = Origin(path.name, header.metadata, {name: spec for name, (spec, _) in header.tensors.items()})
        origin = replace(origin, made=record.read(header.metadata))
    return replace(origin, path=path)


def header_of(patcher: Any) -> tuple[Origin, ...]:
    if (known := patcher.get_attachment(HEADER)) is not None:
        return known
    paths = patcher.cached_patcher_init[1][0] if patcher.cached_patcher_init else None  # what a stock loader read
    return tuple(_read(Path(path)) for path in (paths if isinstance(paths, list) else [paths]) if isinstance(path, str))


def _plain(name: str) -> str:
    return f"{name.removesuffix('scale')}weight" if name.endswith("norm.scale") else name  # as ComfyUI renames them


def origin_of(patcher: Any, state: Mapping[str, Tensor]) -> Origin:
    """The file that a network with this state dict came from, with its tensors and layers under the network's names."""
    shapes, origins = {name: tensor.shape for name, tensor in state.items()}, header_of(patcher)
    best, names, specs = origins[0] if len(origins) == 1 else Origin(), dict[str, str](), dict[str, Spec]()
    for origin in origins:
        offered = {_plain(name): spec for name, spec in origin.specs.items()}
        found = match_layers(shapes, {name: spec.shape for name, spec in offered.items()})
        if len(found) > len(names):
            best, names, specs = origin, found, offered

    def renamed(by_layer: Mapping[str, Fact]) -> dict[str, Fact]:
        layers = {ours.removesuffix(".weight"): theirs.removesuffix(".weight") for ours, theirs in names.items()}
        return {ours: by_layer[theirs] for ours, theirs in layers.items() if theirs in by_layer}

    made = best.made and replace(
        best.made, weight_errors=renamed(best.made.weight_errors), output_errors=renamed(best.made.output_errors)
    )
    whole = best.whole and len(names) >= sum(bool(spec.nbytes) for spec in specs.values())
    specs = {ours: specs[theirs] for ours, theirs in names.items()}
    return replace(best, specs=specs, made=made, whole=whole, layers=renamed(best.layers))


def narrowest_type(tensor: Tensor) -> torch.dtype:
    """Where no file tells: the 16-bit type that a float32 tensor was widened from, if it was."""
    if tensor.dtype == torch.float32 and tensor.dim() and not tensor.is_meta:
        pieces = tensor.detach().reshape(-1).split(1 << 20)
        for dtype in (torch.bfloat16, torch.float16):
            if all(torch.equal(piece.to(dtype).float(), piece) for piece in pieces):
                return dtype
    return tensor.dtype
