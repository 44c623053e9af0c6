"""Models that were quantized while loading, kept on disk so that the next start reads them."""

from __future__ import annotations

import contextlib
import hashlib
import re
from pathlib import Path

from ...kernels import cache
from ..errors import W6A8Error
from ..sizes import human_size
from . import output_file, record, safetensors_io
from .pipeline import Conversion

_OWN = re.compile(r"(.*\.[0-9a-f]{24}\.safetensors)(\.[0-9a-f]{8}\.partial)?")  # nothing else is ever deleted


def folder() -> Path:
    return cache.folder() / "models"


def path_of(conversion: Conversion) -> Path:
    """Its name changes with the source's files, the options, the kind of device and the pack's version."""
    source, plan = conversion.source, conversion.plan
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files]
    facts = files, plan.provenance.options, plan.provenance.device, record.PACK_VERSION, plan.specs(source)
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
    stem = re.sub(r"[^\w-]", "_", Path(source.name).stem)[:40]
    return folder() / f"{stem}.{digest}.safetensors"


def find(conversion: Conversion) -> Path | None:
    """The cached result, if there is a whole one. `conversion` then has its errors, as if it had run."""
    path = path_of(conversion)
    try:
        made = record.read(safetensors_io.read_header(path).metadata)
    except (W6A8Error, OSError):  # a damaged one is written anew
        return None
    if made is None:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # it was used last
    conversion.errors = made.weight_errors | made.output_errors
    return path


def _trim(limit: int) -> bool:
    """Delete the files that were used longest ago until the rest are within `limit`. Returns whether they are."""
    matches = [match for path in folder().glob("*") if (match := _OWN.fullmatch(path.name))]
    for match in matches:
        if match[2]:
            output_file.clear_leftovers(folder() / match[1])
    files = [path for match in matches if not match[2] and (path := folder() / match[0]).is_file()]
    total = sum(path.stat().st_size for path in files)
    for path in sorted(files, key=lambda path: path.stat().st_mtime_ns):
        if total > limit:
            size = path.stat().st_size
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                path.unlink()
                total -= size
    return total <= limit


def refusal(conversion: Conversion, limit: int) -> str:
    """Make room for the result. Returns why it cannot be cached, with the remedy, or nothing."""
    size = conversion.plan.file_size(conversion.source)
    if size > limit:
        return f"it takes {human_size(size, round_up=True)}, and the cache may hold {human_size(limit)}. Raise `cache`."
    try:
        if not _trim(limit - size):
            return "the cache is full of models that are in use. Raise `cache`."
        output_file.make_room(path_of(conversion), size)
    except (W6A8Error, OSError) as error:
        return f"{getattr(error, 'problem', error)}. Set COMFY_W6A8_CACHE to a folder that has room."
    return ""


def store(conversion: Conversion) -> Path:
    conversion.write(path := path_of(conversion), overwrite=True)
    return path
