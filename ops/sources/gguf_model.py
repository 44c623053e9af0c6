"""GGUF files. The gguf library knows their types, and decodes the rare ones."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...kernels.types import spans
from ..bounded_json import parse_object
from ..errors import DOWNLOAD, USE_ORIGINAL, Note, W6A8Error, errors_at
from ..files import safetensors_io
from ..formats import MARKER, Entry, Spec, marker_tensor
from ..formats.decoding import DECODED, piece_on
from . import gguf_text, gguf_vision
from .base import Source
from .decoding import library
from .gguf_blocks import DECODERS
from .gguf_header import Header, Place, read_header

_OWN_FIELDS = ("general.", "tokenizer.", "comfy.gguf.", "quantize.", "split.")
_MARKER_FIELD = "comfy.gguf.quant."
_SD1_CONTEXT = 768


def _by_library(gguf: ModuleType, kind: Any, blocks: Tensor) -> Tensor:
    with np.errstate(all="ignore"):  # NaN is reported later, with its layer
        # One long row, because the library loops over rows in Python.
        values = gguf.quants.dequantize(blocks.numpy().reshape(1, -1), kind)
    return torch.from_numpy(values).view(len(blocks), -1)


def _decode(gguf: ModuleType, kind: Any, stored: Entry, shape: tuple[int, ...], near: torch.device) -> Tensor:
    """Only the stored bytes cross to a GPU."""
    if kind.name in DECODERS:
        decoder, blocks = DECODERS[kind.name], stored.read(near).to(near)
    else:
        decoder, blocks = partial(_by_library, gguf, kind), stored.read()

    size = gguf.GGML_QUANT_SIZES[kind][0]
    weight = torch.empty(shape, dtype=DECODED, device=blocks.device)
    for span in spans(len(blocks), piece_on(blocks.device) // size):
        weight.view(-1, size)[span] = decoder(blocks[span])
    return weight


def _true_shape(name: str, place: Place, header: Header) -> tuple[int, ...]:
    """Converters reshape some tensors to fit their blocks, and llama.cpp drops leading sizes of 1."""
    original = header.fields.get(f"comfy.gguf.orig_shape.{name}")
    if original is None:
        return (1, *place.shape) if name.endswith("_pad_token") and len(place.shape) == 1 else place.shape
    shape = tuple(original.tolist()) if isinstance(original, np.ndarray) else (-1,)
    if not safetensors_io.is_shape(shape) or math.prod(shape) != math.prod(place.shape):
        raise W6A8Error("its recorded shape does not fit its data", DOWNLOAD, layer=name)
    return shape


def _add_tensors(source: Source, path: Path, header: Header) -> None:
    gguf = library("gguf", "gguf", "GGUF")
    known = {int(kind): kind for kind in gguf.GGML_QUANT_SIZES}
    places = []
    for name, place in header.tensors.items():
        if place.kind not in known:
            problem = f"its GGUF type {place.kind} is unknown to the installed gguf library"
            raise W6A8Error(problem, "Update the gguf library, or convert the BF16 original", layer=name)
        kind, shape = known[place.kind], _true_shape(name, place, header)
        size, nbytes = gguf.GGML_QUANT_SIZES[kind]
        if math.prod(shape) % size:
            raise W6A8Error(f"its shape {shape} does not fill whole {kind.name} blocks", DOWNLOAD, layer=name)
        blocks = Spec((math.prod(shape) // size, nbytes), torch.uint8)
        places.append((place.offset, blocks.nbytes))
        if kind.name in safetensors_io.DTYPES:
            spec = Spec(shape, safetensors_io.DTYPES[kind.name])
            source.add(name, Entry(spec, partial(safetensors_io.read_tensor, path, spec, place.offset)))
            continue
        origin = f"GGUF {kind.name}"
        if kind.name not in DECODERS and origin not in source.origin_bits:
            try:
                _by_library(gguf, kind, torch.zeros(1, nbytes, dtype=torch.uint8, device="cpu"))
            except NotImplementedError:
                raise W6A8Error(f"the gguf library cannot decode {kind.name}", USE_ORIGINAL, layer=name) from None
        source.origin_bits[origin] = nbytes * 8 / size
        stored = Entry(blocks, partial(safetensors_io.read_tensor, path, blocks, place.offset))
        decode = partial(_decode, gguf, kind, stored, shape)
        source.add(name, Entry(Spec(shape, DECODED), decode, origin, packed_share=nbytes / size / DECODED.itemsize))
    safetensors_io.check_places(places, path.stat().st_size)


def _add_marker(source: Source, weight: str, text: object) -> None:
    """A Q8_CR file holds ComfyUI's INT8 layers, with each one's marker in a field that is named for its weight."""
    layer, _, part = weight.rpartition(".")
    if part != "weight":
        raise W6A8Error(f"{weight} is packed, though it is no layer's weight", USE_ORIGINAL)
    if not isinstance(text, bytes):
        raise W6A8Error("its marker is not text", DOWNLOAD, layer=layer)
    with errors_at(None, layer):
        marker = parse_object(text, "its marker", DOWNLOAD)
    if not marker.pop("weight_rotated", False):  # its first converter wrote `convrot` and rotated nothing
        marker["convrot"] = False
    source.add(f"{layer}.{MARKER}", Entry.of(marker_tensor(marker)))


def _flatten_projections(source: Source) -> None:
    """stable-diffusion.cpp stores a UNet's proj_in and proj_out as 1x1 convolutions, which they are only in SD1."""
    for name, entry in source.tensors.items():
        block, shape = name.removesuffix("proj_in.weight").removesuffix("proj_out.weight"), entry.spec.shape
        keys = source.tensors.get(f"{block}transformer_blocks.0.attn2.to_k.weight")
        matrix = tuple(size for size in shape if size != 1)
        if keys and keys.spec.shape[-1:] != (_SD1_CONTEXT,) and len(matrix) == 2 < len(shape):
            source.tensors[name] = entry.then(torch.squeeze, Spec(matrix, entry.spec.dtype))


def _add_vision(source: Source, encoder: Path, tower: gguf_vision.Tower) -> None:
    width = math.prod(source.tensors["model.embed_tokens.weight"].spec.shape[1:])
    if not (path := gguf_vision.find_mmproj(encoder, tower, width)):
        source.notes.append(
            Note(
                "It has no vision tower, and no mmproj file beside it fits. For workflows that show it a picture, "
                "such as Qwen-Image-Edit, put its mmproj GGUF in the same folder."
            )
        )
        return
    source.add_file(path)
    with errors_at(path):
        _add_tensors(mmproj := Source("", {}), path, read_header(path))
        gguf_vision.add_tower(source, tower, mmproj)
    source.notes.append(Note(f"Its vision tower is read from {path.name}.", is_warning=False))


def read(paths: list[Path]) -> Source:
    source = Source("", {})
    fields: dict[str, Any] = {}
    for path in paths:
        with errors_at(path):
            header = read_header(path)
            _add_tensors(source, path, header)
        fields = header.fields | fields
    if gguf_text.architecture_of(fields) == "clip" and "v.patch_embd.weight" in source.tensors:
        remedy = "Give the encoder's own GGUF, and keep this file in the same folder"
        raise W6A8Error("this is an mmproj, the vision tower of a text encoder", remedy)
    for key in [key for key in fields if key.startswith(_MARKER_FIELD)]:
        _add_marker(source, key.removeprefix(_MARKER_FIELD), fields[key])
    _flatten_projections(source)
    source.metadata = {
        key: value.decode(errors="replace")
        for key, value in fields.items()
        if isinstance(value, bytes) and not key.startswith(_OWN_FIELDS)
    }
    if "token_embd.weight" in source.tensors:
        gguf_text.restore(source, fields)
        if tower := gguf_vision.TOWERS.get(gguf_text.architecture_of(fields)):
            _add_vision(source, paths[0], tower)
    return source
