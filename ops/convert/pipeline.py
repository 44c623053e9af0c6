"""Source, plan, quantize, sink: the one path behind the command line and every node."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.devices import is_out_of_memory
from ...kernels.log import warn_once
from ..errors import W6A8Error
from ..files import integrity, record, safetensors_io, transfer
from ..formats import Entry, OwnFormat
from ..formats.entry import CPU
from ..planning.options import Options
from ..planning.plan import LayerPlan, Plan
from ..planning.recordings import Hessians
from ..quantize.encoding import Task
from ..sources import guards
from ..sources.base import Source

Progress = Callable[[int, int], None]  # work done and work in all; it may raise to cancel
Stream = Generator[tuple[str, Tensor]]

WORK_VRAM = 2 << 30  # for the weights that wait, the one that is quantized, and the results on their way back
_COPY_SHARE = 16  # quantizing a weight takes about this many times as long as copying it
_FULL = "The GPU is too full to hold a whole weight, so weights are decoded on the CPU, which is slower."


class _Pace(NamedTuple):
    """How far reading and writing run beside the quantizer."""

    threads: int  # that read, and again that fetch results
    bytes_ahead: int  # of weights that wait. One always may
    tensors_behind: int  # results that wait


_ON_CPU = _Pace(1, 0, 1)  # the quantizer is the slowest part, so more would only take RAM
_ON_GPU = _Pace(6, 512 << 20, 16)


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

    @property
    def _pace(self) -> _Pace:
        """A loaded model merges its patches as it is read, which takes VRAM and is not safe on several threads."""
        return _ON_GPU if self.options.work_device().type == "cuda" and self.source.files else _ON_CPU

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

    def _read(self, entry: Entry, near: torch.device, inference: bool) -> Tensor:
        try:
            with torch.inference_mode(inference), torch.no_grad():
                return entry.read(near)
        except OSError as error:
            raise W6A8Error(f"reading it failed ({error})", "Check the drive", file=self.source.name) from None
        except RuntimeError as error:
            if near == CPU or not is_out_of_memory(error):
                raise
        finally:  # also after an error, which may be only a symptom
            self.source.require_unchanged()
        warn_once(_FULL)
        return self._read(entry, CPU, inference)

    def _read_ahead(self, entries: dict[str, Entry]) -> Stream:
        """A weight that is to be quantized crosses the bus as it is stored, and is decoded on the GPU."""
        pace, inference = self._pace, torch.is_inference_mode_enabled()
        device, conversions = self.options.work_device(), self.plan.conversions()
        pending: deque[tuple[str, Future[Tensor]]] = deque()
        readers = ThreadPoolExecutor(pace.threads, "w6a8-read")
        try:
            for name, entry in entries.items():
                near = device if name in conversions and entry.spec.nbytes <= pace.bytes_ahead else CPU
                pending.append((name, readers.submit(self._read, entry, near, inference)))
                while len(pending) > 1 and sum(entries[one].spec.nbytes for one, _ in pending) > pace.bytes_ahead:
                    yield pending[0][0], pending.popleft()[1].result()
            while pending:
                yield pending[0][0], pending.popleft()[1].result()
        finally:
            readers.shutdown(cancel_futures=True)

    def _quantized(
        self, planned: LayerPlan, chosen: OwnFormat, weight: Tensor, hessians: Hessians
    ) -> dict[str, Tensor]:
        device, stochastic = self.options.work_device(), self.source.tensors[f"{planned.name}.weight"].patched
        inputs = hessians.read(planned.recording, device) if planned.recording else None
        task = Task(planned.name, self.options.effort, device, stochastic, self._advance, inputs)
        try:
            tensors, self.errors[planned.name] = chosen.encode(weight, task)
        except W6A8Error as error:
            raise error.at(self.source.name, planned.name) from None
        except RuntimeError as error:  # the result is made beside the weight
            if weight.device == CPU or not is_out_of_memory(error):
                raise
        else:
            return {f"{planned.name}.{part}": tensor for part, tensor in tensors.items()}
        warn_once(_FULL)
        return self._quantized(planned, chosen, weight.cpu(), hessians)

    def _made(self, copies: bool) -> Stream:
        conversions, hessians = self.plan.conversions(), Hessians()
        entries = {
            name: entry for name, entry in self.plan.inputs(self.source).items() if copies or name in conversions
        }
        work = {
            name: math.prod(entry.spec.shape) // (1 if name in conversions else _COPY_SHARE)
            for name, entry in entries.items()
        }
        self._done, self._total = 0, sum(work.values())
        self._advance(0)
        with contextlib.closing(self._read_ahead(entries)) as stream:
            for name, tensor in stream:
                if name in conversions:
                    yield from self._quantized(*conversions[name], tensor, hessians).items()
                else:
                    yield name, tensor
                    self._advance(work[name])

    def tensors(self, copies: bool = True) -> Stream:
        """The tensors of the result, on the CPU. Without `copies`, only those of the quantized layers."""
        self.require_sound_source()
        pace, fetch = self._pace, torch.inference_mode(torch.is_inference_mode_enabled())(transfer.to_cpu)
        pending: deque[tuple[str, Future[Tensor]]] = deque()
        with ThreadPoolExecutor(pace.threads, "w6a8-fetch") as fetchers, contextlib.closing(self._made(copies)) as made:
            for name, tensor in made:
                pending.append((name, fetchers.submit(fetch, tensor)))
                if len(pending) >= pace.tensors_behind:
                    yield pending[0][0], pending.popleft()[1].result()
            yield from ((name, fetched.result()) for name, fetched in pending)

    def write(
        self,
        path: Path,
        overwrite: bool = False,
        last_facts: Callable[[], dict[str, Any]] = dict,
        extra_metadata: Mapping[str, str] | None = None,
        durable: bool = True,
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
        tensors, ahead = guards.placed(self.tensors(), specs), self._pace.tensors_behind
        safetensors_io.write_behind(path, specs, room, tensors, ahead, overwrite, final_metadata, durable)
        return written[0]
