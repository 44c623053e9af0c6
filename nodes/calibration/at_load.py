"""The loaders' `calibrate`: read files from the cache, or record a draft of them and quantize them with that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...ops.planning.calibratable import calibratable_layers
from ...ops.planning.loader_auto import Stored
from ..host import notices
from ..host.progress import Stretch
from ..loading import conversions, reading
from ..loading.reading import Job, Read
from . import drafts, gathering


def _name(job: Job) -> str:
    return Path(job.conversion.source.name).name


def _uncalibrated(job: Job) -> Job:
    """Its record and its place in the cache are those of a load with `calibrate` off."""
    source, options = job.conversion.source, job.conversion.options
    return job._replace(conversion=conversions.start_conversion(source, replace(options, calibrate=False)))


def _why_nothing_to_do(job: Job) -> str:
    if job.choice and job.choice.found in (Stored.INT8, Stored.OTHER_8_BITS):
        return "it is loaded in its own 8 bits. Set format to w6a8 to quantize it"
    if job.conversion.source.is_quantized:
        return "it is quantized already. Start from the original model"
    return "none of its Linear layers is quantized with these settings"


def _read_calibrated(job: Job, recorded: drafts.Recorded, cache_limit: int | None, progress: Stretch) -> Read:
    if recorded.problem:
        extent = "A part of " * bool(recorded.files)
        remedy = "" if recorded.files else " Turn calibrate off, or it is tried at every load."
        notices.warn(f"{extent}{_name(job)} is not calibrated, because {recorded.problem}.{remedy}")
    if not recorded.files:
        return reading.read(_uncalibrated(job), cache_limit, progress)
    options = replace(job.conversion.options, calibration=recorded.files)
    calibrated = Job(conversions.start_conversion(job.conversion.source, options), job.choice, job.conversion)
    return reading.read(calibrated, cache_limit, progress)


def read_all(jobs: Sequence[Job], cache_limit: int | None, build: drafts.Build) -> list[Read]:
    """The files that load together, under one progress bar."""
    progress, is_asked = Stretch(), any(job.conversion.options.calibrate for job in jobs)
    gaining = [index for index, job in enumerate(jobs) if is_asked and calibratable_layers(job.conversion.plan)]
    cached = {index: file for index in gaining if (file := reading.from_cache(jobs[index], cache_limit))}
    missing = [index for index in gaining if index not in cached]
    running, *stretches = progress.split(
        sum(jobs[index].nbytes for index in missing),
        *(0 if index in cached else job.nbytes for index, job in enumerate(jobs)),
    )

    files = dict(cached)
    if missing:
        with gathering.temporary_folder() as folder:
            recorded = drafts.record([job.conversion for job in jobs], build, folder, running)
            for index in missing:
                files[index] = _read_calibrated(jobs[index], recorded[index], cache_limit, stretches[index])
    for index, job in enumerate(jobs):
        if index not in gaining:
            if is_asked:
                notices.warn(f"{_name(job)} gives calibrate nothing to do: {_why_nothing_to_do(job)}.")
            files[index] = reading.read(_uncalibrated(job) if is_asked else job, cache_limit, stretches[index])
    progress.finish()
    return [files[index] for index in range(len(jobs))]
