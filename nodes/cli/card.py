"""The flags that fit a model to a card: `--budget auto`, `--vram` and `--output-size`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import NamedTuple

import torch

from ...ops.convert import batch
from ...ops.errors import W6A8Error
from ...ops.formats import AUTO
from ...ops.planning import card_fit, working_memory
from ...ops.planning.options import Options
from ...ops.reports import card_report
from ...ops.sizes import OutputSize, is_auto, parse_output_size, parse_vram


def _memory(device: torch.device) -> int:
    if device.type != "cuda":
        raise W6A8Error("the budget auto has no card to fit", "Give the size of the card with --vram, such as 12GB")
    return torch.cuda.get_device_properties(device).total_memory


class Card(NamedTuple):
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
