"""The converter's flags for how to quantize, which card to fit, and what to report."""

from __future__ import annotations

import argparse
import os
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...ops.calibration.stats_file import CalibrationFile, Statistics
from ...ops.convert import batch
from ...ops.errors import W6A8Error
from ...ops.formats import AUTO, TARGETS
from ...ops.planning import card_fit, working_memory
from ...ops.planning.options import SETTINGS, Options, Setting
from ...ops.reports import card_report, report_file
from ...ops.sizes import BitsPerWeight, OutputSize, is_auto, parse_budget, parse_output_size, parse_vram
from ...ops.sources import Source


def path(text: str) -> Path:
    """Windows' shells leave ~ as it is, and so do all after an equals sign."""
    return Path(os.path.expanduser(text))


def _kind_of_flag(setting: Setting) -> dict[str, Any]:
    if setting.is_pattern:
        return {"action": "append", "default": [], "metavar": "REGEX"}
    if isinstance(setting.default, bool):
        return {"action": "store_true"}
    return {"type": type(setting.default), "choices": setting.choices or None, "default": setting.default}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, setting in SETTINGS.items():
        add(f"--{name.replace('_', '-')}", help=setting.help.replace("%", "%%"), **_kind_of_flag(setting))
    add("--device", default="auto", help="where to quantize: auto, cpu, cuda, cuda:1, mps")
    add(
        "--budget", metavar="SIZE",
        help="choose each layer's format so that a file fits a size such as 11GB or 5.5bpw, or with auto, the card",
    )  # fmt: skip
    add("--sizes", metavar="LIST", help="write several files of each source, such as int8,w6a8,5.5bpw,11GB")
    add("--vram", metavar="SIZE", help="fit a card of this size, such as 12GB, in place of this machine's")
    add("--output-size", metavar="WxH[xFRAMES]", default="", help="the picture or video to leave working memory for")
    add(
        "--calibration", action="append", default=[], type=path, metavar="FILE",
        help="statistics from the Calibrate node; repeat it for a checkpoint with several networks",
    )  # fmt: skip
    add("--rank", action="store_true", help="compare W6A8 with other formats on these weights: error against size")
    add("--report", type=path, metavar="FILE", help="write formats and errors as .json, .html or a .md model card")


def options_from(arguments: argparse.Namespace) -> Options:
    """Also refuses bad flags, before any work is done."""
    for file in arguments.calibration:
        Statistics(file)
    given = {name: getattr(arguments, name) for name in SETTINGS}
    given |= {name: "|".join(given[name]) for name, setting in SETTINGS.items() if setting.is_pattern}
    options = Options(
        **given,
        device=arguments.device,
        budget=None if arguments.budget is None or is_auto(arguments.budget) else parse_budget(arguments.budget),
        calibration=tuple(map(CalibrationFile.at, arguments.calibration)),
    )
    options.work_device()
    if arguments.report:
        report_file.require_free(arguments.report, arguments.force)
    return options


def _size(text: str, options: Options) -> batch.Size:
    if text.lower() in TARGETS.keys() - {AUTO}:
        return batch.Size(text.lower(), replace(options, format=text.lower()))
    if not any(map(str.isdigit, text[:2])) or text[0].isalpha():
        formats = ", ".join(name for name in TARGETS if name != AUTO)
        raise W6A8Error(f"--sizes has {text[:40]!r}", f"List formats ({formats}) and budgets such as 11GB or 5.5bpw")
    budget = parse_budget(text)
    name = str(budget) if isinstance(budget, BitsPerWeight) else text
    return batch.Size(name if options.format == AUTO else f"{options.format}_{name}", replace(options, budget=budget))


def sizes_from(arguments: argparse.Namespace, options: Options) -> list[batch.Size]:
    if arguments.sizes is None:
        return [batch.Size(TARGETS[options.format].option, options)]
    if arguments.budget is not None:
        raise W6A8Error("--budget cannot go with --sizes", "Put the budget in the list of --sizes")

    texts = "".join(unicodedata.normalize("NFKC", arguments.sizes).split()).strip(",").split(",")
    sizes = [_size(text, options) for text in texts]
    if options.format != AUTO and all(size.options.budget is None for size in sizes):
        raise W6A8Error(f"--format {options.format} changes none of the --sizes", "Put the format in their list")
    first_of_each = {size.options: size for size in reversed(sizes)}
    return [size for size in dict.fromkeys(sizes) if first_of_each[size.options] == size]


def _memory(device: torch.device) -> int:
    if device.type != "cuda":
        raise W6A8Error("the budget auto has no card to fit", "Give the size of the card with --vram, such as 12GB")
    return torch.cuda.get_device_properties(device).total_memory


class Card(NamedTuple):
    """What `--budget auto`, `--vram` and `--output-size` ask for."""

    memory: int
    size: OutputSize | None  # None: the usual one of each model
    chooses: bool  # False where a format or a budget is given: it is then only told whether that fits

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace, options: Options) -> Card | None:
        size, auto = parse_output_size(arguments.output_size), is_auto(arguments.budget)
        if auto:
            replace(options, budget=1)  # refuses options that cannot go with a budget
        elif arguments.vram is None:
            if size:
                raise W6A8Error("--output-size alone changes nothing", "Add --budget auto or --vram")
            return None
        memory = _memory(options.work_device()) if arguments.vram is None else parse_vram(arguments.vram)
        return cls(memory, size, options.budget is None and options.format == AUTO and arguments.sizes is None)

    def room(self, source: Source) -> card_fit.Room:
        return card_fit.Room(self.memory, working_memory.estimate(source, self.size))

    def prepare(self, job: batch.Job, shared: batch.SharedSource) -> batch.Prepared:
        prepared = batch.prepare(job, shared)
        if not self.chooses:
            return prepared
        fit = card_fit.choose([prepared.source], job.options, self.room(prepared.source))
        if fit.budget is not None:
            prepared = batch.prepare(job._replace(options=replace(job.options, budget=fit.budget)), shared)
        return prepared.with_note(card_report.about_misfit(fit))
