"""Models that were quantized while loading, kept on disk so that the next start reads them."""

from __future__ import annotations

import contextlib
import hashlib
import re
import time
from functools import cache
from pathlib import Path

from ...kernels import cache as kernel_cache
from ..errors import W6A8Error
from ..files import integrity, output_file, safetensors_io
from ..sizes import human_size
from .pipeline import Conversion

# Nothing else is ever deleted: a cached model, one that could not take its name, or one that is being written.
_OWN = re.compile(r"(?P<whole>.*\.[0-9a-f]{24}(\.[0-9a-f]{8})?\.safetensors)(?P<partial>\.[0-9a-f]{8}\.partial)?")
_STAMP = "comfy_w6a8_cache"  # in the header: the file's name, so that another model under that name is noticed
_CODE = (".py", ".cu", ".cuh")
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_ELSEWHERE = "Set COMFY_W6A8_CACHE to a folder that has room"


class NotCachedError(Exception):
    """Its text is the cause and the remedy."""


def folder() -> Path:
    return kernel_cache.folder() / "models"


@cache
def _quantizer_code() -> str:
    """A digest of all that reads, plans and quantizes."""
    root = Path(__file__).parents[2]
    files = sorted(path for floor in ("kernels", "ops") for path in (root / floor).rglob("*") if path.suffix in _CODE)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _fingerprint(path: Path) -> tuple[object, ...]:
    """Two finetunes of one model have the same size, and a copy or an archive can give them the same times."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples.hexdigest()


def path_of(conversion: Conversion) -> Path:
    """Its name changes with the source's files, the options, the kind of device and the quantizer's code."""
    source, plan = conversion.source, conversion.plan
    files = [_fingerprint(path) for path in source.files]
    facts = files, plan.provenance.options, plan.provenance.device, _quantizer_code(), plan.specs(source)
    digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
    stem = re.sub(r"[^\w-]", "_", Path(source.name).stem)[:40]
    return folder() / f"{stem}.{digest}.safetensors"


def find(conversion: Conversion) -> Path | None:
    """The cached result, if there is a sound one. `conversion` then has its errors, as if it had run."""
    try:
        path = path_of(conversion)
        if safetensors_io.read_header(path).metadata.get(_STAMP) != path.name:
            return None
        made = integrity.require_sound([path], conversion.checking([path]))
    except (W6A8Error, OSError):  # a damaged one is written anew
        return None
    if made is None:
        return None

    # Not by touching the file, which would void the verdict on its checksums.
    kernel_cache.store(f"last use of {path.name}", str(time.time_ns()).encode())
    conversion.errors = made.weight_errors | made.output_errors
    return path


def _used_at(path: Path) -> int:
    return max(path.stat().st_mtime_ns, int(kernel_cache.load(f"last use of {path.name}") or 0))


def _trim(limit: int) -> bool:
    """Delete the files that were used longest ago until the rest are within `limit`. Returns whether they are."""
    matches = [match for path in folder().glob("*") if (match := _OWN.fullmatch(path.name))]
    for match in matches:
        if match["partial"]:
            output_file.clear_leftovers(folder() / match["whole"])
    files = [path for match in matches if not match["partial"] and (path := folder() / match[0]).is_file()]
    total = sum(path.stat().st_size for path in files)
    for path in sorted(files, key=_used_at):
        if total > limit:
            size = path.stat().st_size
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                path.unlink()
                total -= size
    return total <= limit


def store(conversion: Conversion, limit: int) -> Path:
    """Convert into the cache. What is wrong with the source raises as ever, and all else a `NotCachedError`."""
    size, path = conversion.plan.file_size(conversion.source), path_of(conversion)
    if size > limit:
        sizes = f"it takes {human_size(size, round_up=True)}, and the cache may hold {human_size(limit)}"
        raise NotCachedError(f"{sizes}. Raise `cache`.")

    try:
        path.unlink(missing_ok=True)  # a damaged one must not count against the limit
        if not _trim(limit - size):
            raise NotCachedError("the cache is full of models that are in use. Raise `cache`.")
        conversion.write(path, overwrite=True, extra_metadata={_STAMP: path.name})
    except OSError as error:
        raise NotCachedError(f"{error}. {_ELSEWHERE}.") from None
    except W6A8Error as error:
        if error.file != path:
            raise
        raise NotCachedError(f"{error.problem}. {_ELSEWHERE}.") from None
    return path
