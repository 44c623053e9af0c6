"""For some text encoders, ComfyUI expects the tokenizer inside the model file."""

from __future__ import annotations

import re
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import Note, W6A8Error
from ..families.family import Tokenizer
from ..families.table import FAMILIES
from ..formats import Entry
from .base import Source
from .side_files import beside, refuse_stand_ins

TOKENIZERS = [tokenizer for family in FAMILIES for tokenizer in family.tokenizers]
_TENSOR = re.compile(rf"(^|[._])({'|'.join(row.tensor for row in TOKENIZERS)})$")


def is_tokenizer(name: str) -> bool:
    return bool(_TENSOR.search(name))


def _as_bytes(name: str, entry: Entry) -> Tensor:
    values = entry.read().flatten()
    if values.dtype == torch.int8:
        return values.view(torch.uint8)
    octets = values.to(torch.uint8)
    if entry.origin or not torch.equal(octets.to(values.dtype), values):  # with an origin, it was quantized
        raise W6A8Error(
            f"its tokenizer {name} was rounded or is damaged: its values are not the bytes of a file",
            "Convert the encoder's original safetensors version instead",
        )
    return octets


def restore_bytes(source: Source) -> None:
    """GGUF has no unsigned bytes, so converters write a tokenizer as one wider number for each. ComfyUI reads bytes."""
    for name, entry in source.tensors.items():
        if is_tokenizer(name) and entry.spec.dtype != torch.uint8:
            source.tensors[name] = replace(Entry.of(_as_bytes(name, entry)), packed_share=entry.spec.dtype.itemsize)


def needed_by(source: Source) -> Tokenizer | None:
    """The tokenizer that ComfyUI needs and the source lacks."""
    if any(row.tensor in source.tensors for row in TOKENIZERS):
        return None
    shapes = {name: entry.spec.shape for name, entry in source.tensors.items()}
    return next((row for row in TOKENIZERS if row.is_needed(shapes)), None)


def embed(source: Source) -> None:
    if not (needed := needed_by(source)):
        return
    model = source.files[0]
    # A diffusers pipeline keeps the tokenizer of text_encoder_2 in tokenizer_2.
    sibling = model.absolute().parent.name.replace("text_encoder", "tokenizer")
    if path := beside(model, needed.file) or beside(model, f"../{sibling}/{needed.file}"):
        source.add_file(path)
        refuse_stand_ins(path)
        source.tensors[needed.tensor] = Entry.of_bytes(path.read_bytes())
    else:
        source.notes.append(
            Note(f"ComfyUI needs this encoder's tokenizer inside the file. Put its {needed.file} beside the source.")
        )
