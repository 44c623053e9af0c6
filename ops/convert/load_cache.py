"""Models that were quantized while loading, kept on disk so that the next start maps them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ...kernels import cache as kernel_cache
from ..calibration.stats_file import CalibrationFile
from ..errors import W6A8Error
from ..files import integrity, output_file, safetensors_io
from ..files.record import Record
from ..formats import OwnFormat, from_marker
from ..planning.plan import Plan, Recording
from ..sizes import human_size, parse_size
from .pipeline import Conversion

SETTING = "COMFY_W6A8_LOAD_CACHE"  # "off", or a size, a folder or both
USUAL_LIMIT = 100 * 10**9
_LEFT_FREE, _LEFT_SHARE = 20 * 10**9, 0.1  # of a drive, whichever is more

# Nothing else is ever deleted: a cached model, one that could not take its name, or one that is being written.
_OWN = re.compile(r"(?P<whole>.*\.[0-9a-f]{24}(\.[0-9a-f]{8})?\.safetensors)(?P<partial>\.[0-9a-f]{8}\.partial)?")
_SIZE_AND_FOLDER = re.compile(r"(?P<size>[\d.,]+ ?[a-z]*(?=\s|$))?\s*(?P<folder>.*)", re.IGNORECASE | re.DOTALL)
OFF = ("off", "0")
_STAMP = "comfy_w6a8_cache"  # in the header: the file's name, so that another model under that name is noticed
_PLAN = "comfy_w6a8_cache_plan"  # in the header of a calibrated one: what statistics that are gone decided
_CODE = (".py", ".cu", ".cuh")
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_ELSEWHERE = f"Free some space, or set {SETTING} to another folder or to off"


class NotCachedError(Exception):
    """Its text is the cause and the remedy."""


@cache
def _quantizer_code() -> str:
    """A digest of all that reads, plans, calibrates and quantizes."""
    root = Path(__file__).parents[2]
    folders = ("kernels", "ops", "nodes/calibration")
    files = sorted(path for folder in folders for path in (root / folder).rglob("*") if path.suffix in _CODE)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _fingerprint(path: Path) -> tuple[object, ...]:
    """Two finetunes of one model have the same size, and a copy or an archive can give them the same times."""
    status, samples = path.stat(), hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(status.st_size * index // _SAMPLES)
            samples.update(file.read(_SAMPLE_BYTES))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, samples.hexdigest()


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _job(conversion: Conversion) -> str:
    """The start of a file's name. Results that share it replace each other."""
    source, plan = conversion.source, conversion.plan
    stem = re.sub(r"[^\w-]", "_", Path(source.name).stem)[:40]
    paths = [str(path.resolve()) for path in source.files]
    return f"{stem}.{_digest(paths, plan.provenance.options, plan.provenance.device, plan.specs(source))}"


def _plan_text(plan: Plan) -> str:
    return json.dumps(
        [[one.format and one.format.marker(), one.reason, one.calibrated, one.why_uncalibrated] for one in plan.layers]
    )


def _plan_as_made(plan: Plan, text: str, path: Path, made: Record) -> Plan:
    """Its recordings name the cached file, and are never read."""
    file, layers = CalibrationFile.at(path), []
    for planned, (marker, reason, is_calibrated, why) in zip(plan.layers, json.loads(text), strict=True):
        chosen = held if marker and isinstance(held := from_marker(marker), OwnFormat) else None
        recording = Recording(file, planned.name) if is_calibrated else None
        layers.append(replace(planned, format=chosen, reason=reason, recording=recording, why_uncalibrated=why))
    provenance = replace(plan.provenance, calibration=made.calibration)
    return replace(plan, layers=layers, provenance=provenance, calibration_files=len(made.calibration))


def _used_at(path: Path) -> int:
    return max(path.stat().st_mtime_ns, int(kernel_cache.load(f"last use of {path.name}") or 0))


@dataclass(frozen=True)
class LoadCache:
    folder: Path
    limit: int

    @classmethod
    def as_set(cls, usual_folder: Path, limit: int | None = None) -> LoadCache | None:
        """None where it is off. `limit` overrides the setting's size, and its `off`."""
        text = os.environ.get(SETTING, "").strip()
        is_off = text.lower() in OFF
        if limit == 0 or (is_off and limit is None):
            return None

        parts = _SIZE_AND_FOLDER.fullmatch("" if is_off else text)
        assert parts
        if named := parts["folder"].strip("\"'"):
            folder = Path(os.path.expanduser(named))
        else:
            folder = kernel_cache.folder() / "models" if os.environ.get("COMFY_W6A8_CACHE") else usual_folder
        remedy = "Write it like 60GB, D:\\w6a8_cache, 60GB D:\\w6a8_cache or off"
        if named and not folder.is_absolute():
            raise NotCachedError(f"{SETTING} has {named!r:.80}, which is neither a size nor a full path. {remedy}.")
        try:
            size = parse_size(parts["size"], "size") if parts["size"] else USUAL_LIMIT
        except W6A8Error as error:
            raise NotCachedError(f"in {SETTING}, {error.problem}. {remedy}.") from None
        return cls(folder, limit or size)

    def _path_of(self, conversion: Conversion) -> Path:
        """It changes with the source's files, the options, the kind of device and the quantizer's code."""
        version = _digest([_fingerprint(path) for path in conversion.source.files], _quantizer_code())
        return self.folder / f"{_job(conversion)}{version}.safetensors"

    def _files(self) -> list[Path]:
        matches = [match for path in self.folder.glob("*") if (match := _OWN.fullmatch(path.name))]
        for match in matches:
            if match["partial"]:
                output_file.clear_leftovers(self.folder / match["whole"])
        return [path for match in matches if not match["partial"] and (path := self.folder / match[0]).is_file()]

    def used(self) -> int:
        """Bytes."""
        return sum(path.stat().st_size for path in self._files())

    def find(self, conversion: Conversion) -> Path | None:
        """The cached result, if there is a sound one. `conversion` then has its plan and errors, as if it had run."""
        try:
            path = self._path_of(conversion)
            if (metadata := safetensors_io.read_header(path).metadata).get(_STAMP) != path.name:
                return None
            if (made := integrity.require_sound([path], conversion.checking([path]))) is None:
                return None
            if conversion.options.calibrate:
                conversion.plan = _plan_as_made(conversion.plan, metadata[_PLAN], path, made)
        except (ValueError, TypeError, KeyError, OSError):  # a damaged one is written anew
            return None

        # Not by touching the file, which would void the verdict on its checksums.
        kernel_cache.store(f"last use of {path.name}", str(time.time_ns()).encode())
        conversion.errors = made.weight_errors | made.output_errors
        return path

    def _spare(self) -> int:
        """The bytes that the drive can give."""
        drive = shutil.disk_usage(self.folder)
        return drive.free - max(_LEFT_FREE, round(drive.total * _LEFT_SHARE))

    def _make_room(self, size: int) -> None:
        """Delete the files that were used longest ago, but none for nothing."""
        if size > self.limit:
            sizes = f"it takes {human_size(size, round_up=True)}, and the cache may hold {human_size(self.limit)}"
            raise NotCachedError(f"{sizes}. Raise `cache`, or the size in {SETTING}.")
        if size <= self._spare() + self.used():
            for path in sorted(self._files(), key=_used_at):
                if size > min(self._spare(), self.limit - self.used()):
                    with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                        path.unlink()
        if size > self._spare():
            left = (
                f"the last {_LEFT_SHARE:.0%} and {_LEFT_FREE // 10**9} GB of the drive of {self.folder} are left free"
            )
            raise NotCachedError(f"it takes {human_size(size, round_up=True)}, and {left}. {_ELSEWHERE}.")
        if size > self.limit - self.used():
            raise NotCachedError(
                f"the cache is full of models that are in use. Raise `cache`, or the size in {SETTING}."
            )

    def store(self, conversion: Conversion, asked: Conversion | None = None) -> Path:
        """Convert into the cache. What is wrong with the source raises as ever, and all else a `NotCachedError`.

        With `calibrate`, `asked` is the conversion as it was planned before there were statistics. That finds it again.
        """
        conversion.source.require_unchanged()
        path, job = self._path_of(asked or conversion), _job(asked or conversion)
        header = {_STAMP: path.name} | ({_PLAN: _plan_text(conversion.plan)} if asked else {})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for outdated in (file for file in self._files() if file.name.startswith(job)):
                with contextlib.suppress(OSError):
                    outdated.unlink()
            self._make_room(conversion.plan.file_size(conversion.source))
            # The first picture does not wait for the drive. What a power cut loses, the checksums find.
            made = conversion.write(path, overwrite=True, extra_metadata=header, durable=False)
            integrity.trust_until_reboot(path, made)
        except OSError as error:
            raise NotCachedError(f"{error}. {_ELSEWHERE}.") from None
        except W6A8Error as error:
            if error.file != path:
                raise
            raise NotCachedError(f"{error.problem}. {_ELSEWHERE}.") from None
        return path
