"""Whether a safetensors or PyTorch file would load in a ComfyUI that lacks the pack. Only its header is read."""

from __future__ import annotations

from pathlib import Path

from ...ops.formats import MARKER, Format
from ...ops.planning.stock_loaders import misread_networks
from ...ops.sources import Source, containers, open_source
from ...ops.sources.rename import foreign_naming


def _formats(source: Source) -> dict[str, Format]:
    decoded = {name.removesuffix(".weight"): entry.was for name, entry in source.tensors.items() if entry.was}
    return decoded | {layer: stored.format for layer, stored in source.stored.items()}


def _parts(source: Source) -> set[str]:
    return {name.rpartition(".")[2] for name in source.tensors}


def _has_markers(as_written: Source) -> bool:
    """ComfyUI applies scales only in a file that has one of its markers."""
    return bool(_parts(as_written) & {MARKER, "scaled_fp8"}) or "_quantization_metadata" in as_written.metadata


def _packings(as_written: Source, source: Source) -> list[str]:
    """FP8 without scales is none."""
    has_scales = any(part.startswith(("weight_scale", "scale_weight")) for part in _parts(as_written))
    origins = {entry.origin for entry in source.tensors.values() if entry.origin}
    return sorted(origins if has_scales else origins - {"FP8"})


def _oldest_comfyui(source: Source, formats: dict[str, Format]) -> tuple[int, ...]:
    if source.record and source.record.oldest_comfyui:
        return tuple(map(int, source.record.oldest_comfyui.split(".")))
    return max((held.oldest_comfyui for held in formats.values()), default=Format.oldest_comfyui)


def stock_problem(path: Path) -> str:
    """The end of a sentence that starts with the file's name. Empty if the stock loader opens the file."""
    as_written = containers.read(path)
    if len(as_written.files) > 1:
        return "is split into shards, which the stock loader does not join"

    source, has_markers = open_source(path), _has_markers(as_written)
    formats = _formats(source) if has_markers else {}
    if not has_markers and (packings := _packings(as_written, source)):
        return (
            f"holds {' and '.join(packings)} weights in another program's packing, which the stock loader does not read"
        )
    if source.mislabelled or misread_networks(source, formats):
        return "is quantized in a way that only the W6A8 loaders read"
    if (oldest := _oldest_comfyui(source, formats)) > Format.oldest_comfyui:
        return f"needs ComfyUI {oldest[0]}.{oldest[1]} or later there"
    if foreign_naming(as_written):
        return "has another program's tensor names, which the stock loader may not know"
    return ""
