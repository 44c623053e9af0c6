"""Which decoder reads a layer. A packing is one row, and a packed layer that no row claims is refused."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from ..bounded_json import parse_object
from ..errors import REDOWNLOAD, USE_ORIGINAL, Note, W6A8Error, counted
from ..files import record
from ..formats import MARKER, Dense, Entry, Format, Spec, format_of, fp8, marker_tensor, read_marker
from ..formats.decoding import DECODED, DENSE, FP8, Decoded
from ..layer_kinds import is_bank, is_embedding, is_vocabulary
from . import embeddings, floats, integers, sdnq, stray_scales
from .base import Source, StoredLayer
from .decoding import Layer
from .finished import is_finished, passes_through
from .side_files import Scheme

# How to know the packing, and its decoder. The first row that matches wins. ComfyUI's formats are in `formats`.
PACKINGS: tuple[tuple[Callable[[Layer], bool], Callable[[Layer], Decoded]], ...] = (
    (lambda layer: layer.has("scale_weight"), floats.legacy_fp8),
    (lambda layer: layer.has("weight_scale_inv"), floats.block_fp8),
    (lambda layer: layer.has("weight_blocks"), floats.mxfp4),
    (lambda layer: layer.has("weight_packed"), integers.compressed_packed),
    (lambda layer: layer.has("qweight"), integers.awq),
    (lambda layer: layer.has("weight", torch.int32), integers.humming),
    (lambda layer: layer.has("weight", torch.uint8) and layer.has("weight_scale_2"), floats.modelopt_nvfp4),
    (lambda layer: layer.has("weight", *FP8, torch.int8) and layer.has("weight_scale"), integers.scaled_bytes),
    (sdnq.claims, sdnq.decode),
    (lambda layer: bool(floats.other_scale(layer)), floats.unlabelled_fp8),
)

_WEIGHT_SCALE = re.compile(r"weight_(scale\w*|s_rel|s_channel|zero_point)|scale_weight|qzeros")
# These describe how activations were quantized, which W6A8 decides for each row as it runs.
_DROPPED = re.compile(rf"(input|output)_(global_)?(scale(_2)?|zero_point)|scale_input|{MARKER}")


def role(name: str) -> str:
    """What the same layer or tensor of every block has in common."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "#", name)


def _is_scaled(layer: Layer) -> bool:
    return any(map(_WEIGHT_SCALE.fullmatch, layer.parts)) or bool(floats.other_scale(layer))


def _check_unpacked(layer: Layer, scaled_roles: set[str]) -> None:
    scale = next(filter(_WEIGHT_SCALE.fullmatch, layer.parts), None)
    if scale and layer.has("weight") and layer.scheme.method:
        raise layer.unread_method()
    if not layer.has("weight"):
        if scale:
            raise W6A8Error(f"it has a {scale} but its weight is missing", REDOWNLOAD)
    elif scale:
        raise W6A8Error(f"it has quantization scales but its {MARKER} marker is missing", REDOWNLOAD)
    elif layer.has("weight", *FP8):
        stray_scales.refuse_beside_fp8(layer)
        if role(layer.name) in scaled_roles or any(map(_DROPPED.fullmatch, layer.parts)):
            raise W6A8Error("its FP8 weight was scaled, and its scale is missing", REDOWNLOAD)
    elif not layer.has("weight", *DENSE):
        dtype = layer.parts["weight"].spec.dtype
        raise W6A8Error(f"its weight is {dtype} in an unknown packing, or its scale is missing", USE_ORIGINAL)


def _decode(layer: Layer, stored: Format | None) -> Decoded | None:
    if stored:
        return stored.decode(layer)._replace(was=stored)
    decoder = next((decoder for claims, decoder in PACKINGS if claims(layer)), None)
    try:
        return decoder(layer) if decoder else None
    except W6A8Error:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError, re.error) as error:
        problem = f"its quantization_config is incomplete or damaged ({error!r:.120})"
        raise W6A8Error(problem, "Download the model's config.json again") from None


def _has_one_fp8_scale(layer: Layer, scale: Entry) -> bool:
    is_one_number = math.prod(scale.spec.shape) == 1 and scale.spec.dtype in DENSE
    return is_one_number and layer.has("weight", *FP8) and len(layer.taken) == 2


class _Unpacker:
    def __init__(self, source: Source, scheme: Scheme, target: str) -> None:
        self.source, self.target = source, target
        self.layers = [Layer(name, parts, scheme=scheme) for name, parts in source.by_layer().items()]
        self.formats: dict[str, Format] = {}
        self.scaled_roles = {role(layer.name) for layer in self.layers if _is_scaled(layer)}

    def find_format(self, layer: Layer) -> None:
        if layer.has(MARKER):
            self.formats[layer.name] = format_of(layer.parts)

    def stays(self, layer: Layer, stored: Format) -> bool:
        if layer.bank and not is_bank(layer.name):  # no plan would quantize it again
            return True
        if layer.has("weight_codebook") and "weight_codebook" not in layer.shared:  # no loader takes one an expert
            return False
        passes = passes_through(layer.name, stored, self.source.finished, self.target)
        return passes or stored.may_be_padded(layer.parts["weight"])

    def for_each_layer(self, step: Callable[[Layer], None]) -> None:
        for layer in self.layers:
            try:
                if layer.name:
                    step(layer)
            except W6A8Error as error:
                raise (error if error.file else error.at(self.source.name, layer.name)) from None

    def unpack(self, layer: Layer) -> None:
        stored, tensors, before = self.formats.get(layer.name), self.source.tensors, list(layer.parts)
        shape = layer.parts["weight"].spec.shape if layer.has("weight") else ()
        scale = layer.parts.get("scale_weight") or layer.parts.get(floats.other_scale(layer) or "weight_scale")
        # One scale for a convolution or a table: decode it as a matrix.
        flattened = len(shape) not in (0, 2) and scale and math.prod(scale.spec.shape) == 1
        if flattened:
            flat = Spec((shape[0], math.prod(shape[1:])), layer.parts["weight"].spec.dtype)
            layer.parts["weight"] = layer.parts["weight"].then(lambda weight: weight.reshape(flat.shape), flat)
        decoded = _decode(layer, stored)
        if decoded is None:
            _check_unpacked(layer, self.scaled_roles)
            return
        weight = layer.entry(decoded)
        if flattened:
            weight = weight.then(lambda matrix: matrix.view(shape), Spec(shape, DECODED))
        for part in layer.parts:
            if part not in layer.taken and part != "bias" and not _DROPPED.fullmatch(part):
                raise W6A8Error(f"its {part} is no part of {decoded.origin} as this pack knows it", USE_ORIGINAL)
        if stored:
            tensors |= {f"{layer.name}.{part}": entry for part, entry in self.relabelled(layer, stored).items()}
            if self.stays(layer, stored):
                self.source.stored[layer.name] = StoredLayer(stored, weight.spec.shape)
                return
            parts = {part: tensors[f"{layer.name}.{part}"] for part in before if part != "bias"}
            weight = replace(weight, as_stored=parts)
        elif scale and _has_one_fp8_scale(layer, scale) and len(shape) == 2:
            was, parts = fp8.with_marker(layer.parts["weight"], scale)
            weight = replace(weight, was=was, as_stored=parts)
        self.source.unpack_layer(layer.name, before, weight)
        self.source.origin_bits[decoded.origin] = decoded.bits

    def relabelled(self, layer: Layer, stored: Format) -> dict[str, Entry]:
        """The tensors that must change for ComfyUI to load a layer that has another tool's label."""
        marker = read_marker(layer.parts[MARKER])
        if "format" in marker and not stored.stand_in:
            return {}
        self.source.mislabelled += marker.get("format") == stored.stand_in
        changed = {MARKER: Entry.of(marker_tensor(marker | stored.marker()))}
        if (scale := layer.parts.get("weight_scale")) and len(scale.spec.shape) == 1:  # it would scale the columns
            changed["weight_scale"] = scale.then(
                lambda rows: rows[:, None], Spec((*scale.spec.shape, 1), scale.spec.dtype)
            )
        return changed

    def widen_fp8(self) -> None:
        """ComfyUI would compute in the type of an FP8 norm, so none is left in a file with markers."""
        for name, entry in list(self.source.tensors.items()):
            layer, _, part = name.rpartition(".")
            if entry.spec.dtype not in FP8 or layer in self.source.stored:
                continue
            if part == "weight" and is_embedding(layer) and len(entry.spec.shape) == 2:
                embeddings.keep_fp8(self.source, layer, entry)
            else:
                self.source.tensors[name] = replace(fp8.widened(entry, is_weight=part == "weight"), origin="FP8")
                self.source.origin_bits["FP8"] = 8


def _unfold_header_markers(source: Source) -> None:
    """Markers in the header override those of the layers, so they become the layers' own."""
    if (text := source.metadata.pop("_quantization_metadata", None)) is None:
        return
    markers = parse_object(text.encode(errors="replace"), "its _quantization_metadata", REDOWNLOAD).get("layers")
    if not isinstance(markers, dict):
        raise W6A8Error("its _quantization_metadata lists no layers", REDOWNLOAD)
    layers = source.by_layer()
    for name, marker in markers.items():
        # A header can outlive the layers that it lists, and the prefix that they had.
        if layer := next((layer for layer in (name, f"model.diffusion_model.{name}") if layer in layers), None):
            source.tensors[f"{layer}.{MARKER}"] = Entry.of(marker_tensor(marker))


def _drop_legacy_markers(source: Source) -> None:
    for name in [name for name in source.tensors if name.rpartition(".")[2] == "scaled_fp8"]:
        del source.tensors[name]
        parts = {key: entry for key, entry in source.tensors.items() if key.startswith(name.removesuffix("scaled_fp8"))}
        has_scales = any(key.endswith((".scale_weight", ".weight_scale")) for key in parts)
        if not has_scales and any(entry.spec.dtype in FP8 for entry in parts.values()):
            raise W6A8Error(f"it is marked as {name}, but every scale is missing", REDOWNLOAD)


def unpack(source: Source, scheme: Scheme, target: str) -> None:
    """Check every packed layer. Those that do not pass through become dense."""
    _unfold_header_markers(source)
    floats.split_mxfp4_names(source)
    _drop_legacy_markers(source)
    unpacker = _Unpacker(source, scheme, target)
    unpacker.for_each_layer(unpacker.find_format)
    source.finished = is_finished(unpacker.formats, record.KEY in source.metadata, target)
    unpacker.for_each_layer(unpacker.unpack)
    stray_scales.refuse_elsewhere(source)
    if not source.finished:
        unpacker.widen_fp8()


def passing_notes(source: Source) -> list[Note]:
    passing = Counter(stored.format.name for stored in source.stored.values())
    return [
        Note(
            f"{counted(count, 'layer')} {'is' if count == 1 else 'are'} {name} already, and unchanged.",
            is_warning=False,
        )
        for name, count in passing.items()
    ]


def keep_high_precision(source: Source) -> None:
    """Whoever made a checkpoint for vLLM chose which layers to leave unquantized, and that choice stands.

    Its tools never quantize an embedding or a head, so leaving those was no choice.
    """
    for layer, parts in source.by_layer().items():
        weight = None if is_vocabulary(layer) else parts.get("weight")
        if weight and len(weight.spec.shape) == 2 and not weight.origin and layer and layer not in source.stored:
            source.stored[layer] = StoredLayer(Dense.of(weight.spec.dtype), weight.spec.shape)
