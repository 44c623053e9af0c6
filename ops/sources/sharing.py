"""A loader's budget uses 5 bits unasked. A file that is saved from its model must still open without the pack."""

from __future__ import annotations

from dataclasses import replace

from ..errors import Note, counted
from ..formats import AUTO, MARKER, W5A8, Entry, marker_tensor
from ..sizes import human_size
from .base import Source, StoredLayer


def _was_not_asked(source: Source) -> bool:
    options = source.record.options if source.record else {}
    return options.get("budget") is not None and options.get("format") == AUTO


def without_unasked_formats(source: Source) -> Source:
    """Such layers become W6A8, which holds the same values."""
    if not _was_not_asked(source):
        return source

    tensors, stored, count, extra_bytes = dict(source.tensors), dict(source.stored), 0, 0
    for name, entry in source.tensors.items():
        layer = name.removesuffix(".weight")
        held = source.stored.get(layer)
        narrow, shape = (held.format, held.shape) if held else (entry.was, entry.spec.shape)
        if not isinstance(narrow, W5A8):
            continue

        wide = narrow.widened()
        if held:
            tensors[name] = entry.then(narrow.widened_codes, wide.specs(*shape)["weight"])
            tensors[f"{layer}.{MARKER}"] = Entry.of(marker_tensor(wide.marker(*shape[:-2])))
            stored[layer] = StoredLayer(wide, shape)
        else:  # a LoRA is merged into it
            tensors[name] = replace(entry, was=wide)
        count, extra_bytes = count + 1, extra_bytes + wide.nbytes(*shape) - narrow.nbytes(*shape)

    note = Note(
        f"The loader's budget gave 5 bits to {counted(count, 'layer')}, which stock ComfyUI does not load. The file "
        f"has 6 there, which adds {human_size(extra_bytes)} and no quality. For a file within the budget, set the "
        f"loader's format to {W5A8.option} to keep 5 bits, or turn on its portable to do without them."
    )
    return replace(source, tensors=tensors, stored=stored, notes=[*source.notes, note]) if count else source
