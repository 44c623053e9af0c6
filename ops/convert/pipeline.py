"""Source, plan, quantize, sink: the one path behind the command line and every node."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.devices import is_out_of_memory
from ...kernels.log import warn_once
from ..errors import W6A8Error
from ..files import integrity, record, safetensors_io, transfer
from ..files.behind import Stream, behind
from ..formats import Entry, OwnFormat
from ..formats.entry import CPU
from ..planning.options import Options
from ..planning.plan import LayerPlan, Plan
from ..planning.recordings import Hessians
from ..quantize.encoding import Encoded, Task
from ..sources import guards
from ..sources.base import Source

Progress = Callable[[int, int], None]  # work done and work in all; it may raise to cancel
_Results = Generator[tuple[int, str, Tensor]]  # with the index of the conversion that each tensor is for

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


class _Read(NamedTuple):
    """One tensor of the source, and what becomes of it."""

    name: str
    entry: Entry
    takers: dict[LayerPlan | None, list[int]]  # the conversions, by how they quantize it. Those under None copy it

    @property
    def is_quantized(self) -> bool:
        return any(self.takers)

    def work(self, planned: LayerPlan | None) -> int:
        return math.prod(self.entry.spec.shape) // (1 if planned else _COPY_SHARE)


def _reads(source: Source, plans: Sequence[Plan], copies: bool) -> list[_Read]:
    """In the source's order, which is that of every result. Plans that agree on a layer share its quantizing."""
    reads: dict[tuple[str, int], _Read] = {}
    for index, plan in enumerate(plans):
        conversions = plan.conversions()
        for name, entry in plan.inputs(source).items():
            planned = replace(conversions[name][0], reason="") if name in conversions else None
            if planned or copies:
                read = reads.setdefault((name, id(entry)), _Read(name, entry, {}))
                read.takers.setdefault(planned, []).append(index)

    places = {name: place for place, name in enumerate(source.tensors)}

    def place(read: _Read) -> int:
        """The parts of a layer that stays as it is stored take the place of its decoded weight."""
        is_part = source.tensors.get(read.name) is not read.entry
        return places[f"{read.name.rpartition('.')[0]}.weight" if is_part else read.name]

    return sorted(reads.values(), key=place)


class Output(NamedTuple):
    path: Path
    overwrite: bool = False
    # Gives fields of the record that are known only at the end. The plan holds their room.
    last_facts: Callable[[], dict[str, Any]] = dict
    extra_metadata: Mapping[str, str] = {}
    durable: bool = True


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

    def _read_ahead(self, reads: Sequence[_Read]) -> Generator[tuple[_Read, Tensor]]:
        """A weight that is to be quantized crosses the bus as it is stored, and is decoded on the GPU."""
        pace, inference, device = self._pace, torch.is_inference_mode_enabled(), self.options.work_device()
        pending: deque[tuple[_Read, Future[Tensor]]] = deque()
        readers = ThreadPoolExecutor(pace.threads, "w6a8-read")
        try:
            for read in reads:
                near = device if read.is_quantized and read.entry.spec.nbytes <= pace.bytes_ahead else CPU
                pending.append((read, readers.submit(self._read, read.entry, near, inference)))
                while len(pending) > 1 and sum(one.entry.spec.nbytes for one, _ in pending) > pace.bytes_ahead:
                    yield pending[0][0], pending.popleft()[1].result()
            while pending:
                yield pending[0][0], pending.popleft()[1].result()
        finally:
            readers.shutdown(cancel_futures=True)

    def _quantized(self, planned: LayerPlan, chosen: OwnFormat, weight: Tensor, hessians: Hessians) -> Encoded:
        device, stochastic = self.options.work_device(), self.source.tensors[f"{planned.name}.weight"].patched
        inputs = hessians.read(planned.recording, device) if planned.recording else None
        task = Task(planned.name, self.options.effort, device, stochastic, self._advance, inputs)
        try:
            tensors, distance = chosen.encode(weight, task)
        except W6A8Error as error:
            raise error.at(self.source.name, planned.name) from None
        except RuntimeError as error:  # the result is made beside the weight
            if weight.device == CPU or not is_out_of_memory(error):
                raise
        else:
            return Encoded({f"{planned.name}.{part}": tensor for part, tensor in tensors.items()}, distance)
        warn_once(_FULL)
        return self._quantized(planned, chosen, weight.cpu(), hessians)

    def _made(self, conversions: Sequence[Conversion], copies: bool) -> _Results:
        reads, hessians = _reads(self.source, [one.plan for one in conversions], copies), Hessians()
        self._done, self._total = 0, sum(read.work(planned) for read in reads for planned in read.takers)
        self._advance(0)
        with contextlib.closing(self._read_ahead(reads)) as stream:
            for read, tensor in stream:
                for planned, takers in read.takers.items():
                    if planned and planned.format:
                        parts, error = self._quantized(planned, planned.format, tensor, hessians)
                        for index in takers:
                            conversions[index].errors[planned.name] = error
                    else:
                        parts = {read.name: tensor}
                        self._advance(read.work(None))
                    yield from ((index, name, part) for index in takers for name, part in parts.items())
                    del parts  # or it would take memory while the next are made

    def _results(self, conversions: Sequence[Conversion], copies: bool = True) -> _Results:
        """On the CPU, from one reading of the source."""
        self.require_sound_source()
        pace, fetch = self._pace, torch.inference_mode(torch.is_inference_mode_enabled())(transfer.to_cpu)
        pending: deque[tuple[int, str, Future[Tensor]]] = deque()
        made = self._made(conversions, copies)
        with ThreadPoolExecutor(pace.threads, "w6a8-fetch") as fetchers, contextlib.closing(made):
            for index, name, tensor in made:
                pending.append((index, name, fetchers.submit(fetch, tensor)))
                if len(pending) >= pace.tensors_behind:
                    yield pending[0][0], pending[0][1], pending.popleft()[2].result()
            yield from ((index, name, fetched.result()) for index, name, fetched in pending)

    def tensors(self, copies: bool = True) -> Stream:
        """The tensors of the result, on the CPU. Without `copies`, only those of the quantized layers."""
        with contextlib.closing(self._results([self], copies)) as results:
            yield from ((name, tensor) for _, name, tensor in results)

    def _write_file(self, output: Output, tensors: Stream) -> record.Record:
        written, extra = [], dict(output.extra_metadata)

        def final_metadata(checksums: dict[str, str]) -> dict[str, str]:
            made = self.plan.record_of(self.source, self.errors)
            written.append(replace(made, crc32=checksums, **output.last_facts()))
            self.source.require_unchanged()
            return record.header(self.source.metadata, written[0]) | extra

        specs, room = self.plan.file_specs(self.source), self.plan.widest_header(self.source) | extra
        placed = guards.placed(tensors, specs)
        safetensors_io.write(output.path, specs, room, placed, output.overwrite, final_metadata, output.durable)
        return written[0]

    @staticmethod
    def write_together(outputs: Mapping[Conversion, Output]) -> list[Future[record.Record]]:
        """Write the results while the next tensors are read and quantized. Gives the outcome of each.

        The conversions have one source, device and effort, and the first shows the progress. A file that cannot be
        written does not stop the others. A fault of the source is raised, and leaves no file.
        """
        conversions = list(outputs)
        first, ahead = conversions[0], max(conversions[0]._pace.tensors_behind // len(outputs), 1)
        with contextlib.ExitStack() as stack:
            writers = [stack.enter_context(behind(partial(one._write_file, outputs[one]), ahead)) for one in outputs]
            for index, name, tensor in stack.enter_context(contextlib.closing(first._results(conversions))):
                writers[index].hand((name, tensor))
                if all(writer.outcome.done() for writer in writers):
                    break
        return [writer.outcome for writer in writers]

    def write(
        self,
        path: Path,
        overwrite: bool = False,
        extra_metadata: Mapping[str, str] | None = None,
        durable: bool = True,
    ) -> record.Record:
        output = Output(path, overwrite, extra_metadata=extra_metadata or {}, durable=durable)
        return self.write_together({self: output})[0].result()
