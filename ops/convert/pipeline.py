"""Source, plan, quantize, sink: the one path behind the command line and every node."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import W6A8Error
from ..files import integrity, record, safetensors_io
from ..planning.options import Options
from ..planning.plan import Plan
from ..planning.recordings import Hessians
from ..quantize.encoding import Task
from ..sources import guards
from ..sources.base import Source

Progress = Callable[[int, int], None]  # work done and work in all; it may raise to cancel
_COPY_SHARE = 16  # quantizing a weight takes about this many times as long as copying it


class Conversion:
    """One run of a plan over a source.

    `errors` fills with each quantized layer's relative L2 error: of its output where it is calibrated,
    else of its weight.
    """

    def __init__(self, source: Source, plan: Plan, options: Options, progress: Progress | None = None) -> None:
        self.source, self.plan, self.options = source, plan, options
        self.errors: dict[str, float] = {}
        self._progress = progress or (lambda done, total: None)
        self._done = self._total = 0

    def _advance(self, work: int) -> None:
        self._done += work
        self._progress(self._done, self._total)

    def checking(self, paths: Sequence[Path]) -> integrity.Advance:
        """Shows the progress of a check of these files."""
        self._done, self._total = 0, sum(path.stat().st_size for path in paths)
        return self._advance

    def require_sound_source(self) -> None:
        """Or damage would be run, or be written with new checksums that vouch for it."""
        self.source.require_unchanged()
        if self.source.files:
            integrity.require_sound(self.source.files, self.checking(self.source.files))

    def _read_ahead(self, names: list[str]) -> Generator[tuple[str, Tensor]]:
        inference = torch.is_inference_mode_enabled()

        def read(name: str) -> Tensor:
            try:
                with torch.inference_mode(inference), torch.no_grad():
                    return self.source.tensors[name].read()
            except OSError as error:
                raise W6A8Error(f"reading it failed ({error})", "Check the drive", file=self.source.name) from None
            finally:  # also after an error, which may be only a symptom
                self.source.require_unchanged()

        with ThreadPoolExecutor(1, "w6a8-read") as reader:
            pending = [reader.submit(read, name) for name in names[:1]]
            for index, name in enumerate(names, 1):
                tensor = pending.pop().result()
                pending += [reader.submit(read, following) for following in names[index : index + 1]]
                yield name, tensor

    def tensors(self, copies: bool = True) -> Generator[tuple[str, Tensor]]:
        """The tensors of the result, on the CPU. Without `copies`, only those of the quantized layers."""
        self.require_sound_source()
        conversions, device = self.plan.conversions(), self.options.work_device()
        hessians = Hessians()
        work = {
            name: math.prod(entry.spec.shape) // (1 if name in conversions else _COPY_SHARE)
            for name, entry in self.source.tensors.items()
            if copies or name in conversions
        }
        self._done, self._total = 0, sum(work.values())
        self._advance(0)
        with contextlib.closing(self._read_ahead(list(work))) as stream:
            for name, tensor in stream:
                if name not in conversions:
                    yield name, tensor.cpu()
                    self._advance(work[name])
                    continue
                planned, chosen = conversions[name]
                stochastic = self.source.tensors[name].patched
                inputs = hessians.read(planned.recording, device) if planned.recording else None
                try:
                    encoded = chosen.encode(
                        tensor, Task(planned.name, self.options.effort, device, stochastic, self._advance, inputs)
                    )
                except W6A8Error as error:
                    raise error.at(self.source.name, planned.name) from None
                self.errors[planned.name] = encoded.error
                for part, value in encoded.tensors.items():
                    yield f"{planned.name}.{part}", value.cpu()

    def write(
        self,
        path: Path,
        overwrite: bool = False,
        last_facts: Callable[[], dict[str, Any]] = dict,
        extra_metadata: Mapping[str, str] | None = None,
    ) -> record.Record:
        """Write the result while the next tensors are read and quantized.

        `last_facts` gives fields of the record that are known only at the end. The plan holds their room.
        """
        written, extra = [], dict(extra_metadata or {})

        def final_metadata(checksums: dict[str, str]) -> dict[str, str]:
            written.append(replace(self.plan.record_of(self.source, self.errors), crc32=checksums, **last_facts()))
            self.source.require_unchanged()
            return record.header(self.source.metadata, written[0]) | extra

        specs, room = self.plan.file_specs(self.source), self.plan.widest_header(self.source) | extra
        tensors = guards.placed(self.tensors(), specs)
        safetensors_io.write_behind(path, specs, room, tensors, replace=overwrite, final_metadata=final_metadata)
        return written[0]
