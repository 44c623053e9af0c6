"""The converter's flags for how to quantize, which card to fit, and what to report."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...ops.calibration.stats_file import CalibrationFile, Statistics
from ...ops.convert import batch
from ...ops.errors import W6A8Error
from ...ops.formats import AUTO
from ...ops.planning import card_fit, working_memory
from ...ops.planning.options import SETTINGS, Options, Setting
from ...ops.reports import card_report, report_file
from ...ops.sizes import OutputSize, is_auto, parse_output_size, parse_size, parse_vram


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
        help="choose each layer's format so that a file fits a size such as 11GB, or with auto, the card",
    )  # fmt: skip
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
        budget=None if arguments.budget is None or is_auto(arguments.budget) else parse_size(arguments.budget),
        calibration=tuple(map(CalibrationFile.at, arguments.calibration)),
    )
    options.work_device()
    if arguments.report:
        report_file.require_free(arguments.report, arguments.force)
    return options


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
        return cls(memory, size, options.budget is None and options.format == AUTO)

    def prepare(self, job: batch.Job, options: Options) -> tuple[batch.Prepared, card_report.CardReport]:
        prepared = batch.prepare(job, options)
        room = card_fit.Room(self.memory, working_memory.estimate(prepared.source, self.size))
        if self.chooses:
            fit = card_fit.choose([prepared.source], options, room)
            if fit.budget is not None:
                prepared = batch.prepare(job, replace(options, budget=fit.budget))
            prepared = prepared.with_note(card_report.about_misfit(fit))
        return prepared, card_report.describe(prepared.source, prepared.plan, options, room)
