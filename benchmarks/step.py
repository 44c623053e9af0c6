"""One whole pass of each model family in ComfyUI: the pack against BF16, the stock formats and ComfyUI-GGUF.

Weights are random and resident. All compute in BF16, with the same attention, and none is compiled.
GGUF's Q6_K blocks are valid but unrelated to the others' weights, so it has a time and no error.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import json
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from comfy_w6a8 import kernels
from comfy_w6a8.kernels.log import cause
from testbed import comfyui
from testbed.families import FAMILIES, Family
from testbed.kernel_times import kernel_times
from testbed.metrics import relative_error
from testbed.other_models import ALL_MODELS

from . import step_tables
from .contestants import OURS, TITLES, Contestants, find_gguf
from .step_tables import LONG_PASS_MS, Result
from .timing import machine

Pass = Callable[[], Tensor]

_ATTENTION = ("host", "exact", "fastest")  # the choices of the input `attention`, in their order
_SIZES = ("real", "whole", "small")
_FIRST_PASSES = 3  # at a size. By then, every kind of block is traced and recorded


class _Entry(NamedTuple):
    result: Result
    work: Pass
    at_new_size: Pass | None = None


class _Sample(NamedTuple):
    wall_ms: float
    host_ms: float
    peak_mib: float


@contextlib.contextmanager
def _as_gap(*results: Result) -> Iterator[None]:
    """A failure leaves a gap in the table, and the others go on."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        for result in results:
            result.failure = f"{type(error).__name__}: {cause(error)} ({Path(place.filename).name}:{place.lineno})"


def _pass_of(patcher: Any, inputs: dict[str, Any], result: Result) -> Pass:
    """`apply_model` with the options and wrappers that a sampler would hand it."""
    import comfy.model_patcher
    import comfy.sampler_helpers

    from comfy_w6a8.nodes.patches.tracing import worth

    least_seconds = 0 if result.contestant == "traced" else worth.LEAST_SECONDS
    options = comfy.model_patcher.create_model_options_clone(patcher.model_options)
    comfy.sampler_helpers.prepare_model_patcher(patcher, {}, options)
    patcher.pre_run()

    def run() -> Tensor:
        backend = kernels.use_backend(result.backend) if result.backend else contextlib.nullcontext()
        with backend, mock.patch.object(worth, "LEAST_SECONDS", least_seconds):
            return patcher.model.apply_model(**inputs, transformer_options=dict(options["transformer_options"]))

    return run


def _sample(work: Pass) -> _Sample:
    on_gpu, held = torch.cuda.is_available(), 0
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()

    began = time.perf_counter()
    work()
    returned = time.perf_counter()
    if on_gpu:
        torch.cuda.synchronize()
    ended = time.perf_counter()

    peak = torch.cuda.max_memory_allocated() - held if on_gpu else 0
    return _Sample((ended - began) * 1e3, (returned - began) * 1e3, peak / 2**20)


def _extra_of_first_passes(work: Pass) -> float:
    *first, later = (_sample(work).wall_ms for _ in range(_FIRST_PASSES + 1))
    return sum(first) - _FIRST_PASSES * later


def _wider(family: Family, size: str) -> Family:
    spec = family.sizes[size]
    latent = (*spec.latent[:-1], spec.latent[-1] + 4)
    return dataclasses.replace(family, sizes={size: dataclasses.replace(spec, latent=latent)})


def _race(entries: list[_Entry], rounds: int) -> None:
    """Contestants take turns, so that all meet the same clocks and heat."""
    reference = None
    for result, work, _ in entries:
        with _as_gap(result):
            result.first_peak_mib = _sample(work).peak_mib or None  # in which the pack checks or traces its blocks
            output = work()
            if result.contestant == "bf16":
                reference = output
            elif reference is not None and result.contestant != "gguf":
                result.error = relative_error(output, reference)

    samples: list[list[_Sample]] = [[] for _ in entries]
    for done in range(rounds):
        if done >= 3 and all(taken[-1].wall_ms > LONG_PASS_MS for taken in samples if taken):
            break
        for (result, work, _), taken in zip(entries, samples, strict=True):
            if not result.failure:
                with _as_gap(result):
                    taken.append(_sample(work))

    for (result, work, at_new_size), taken in zip(entries, samples, strict=True):
        if not result.failure:
            result.wall_ms = statistics.median(sample.wall_ms for sample in taken)
            result.host_ms = statistics.median(sample.host_ms for sample in taken)
            result.peak_mib = max(sample.peak_mib for sample in taken) or None
            with _as_gap(result):
                result.kernels, result.profiled_ms = kernel_times(work)
                if at_new_size:
                    result.new_size_ms = _extra_of_first_passes(at_new_size)


def _enter(family: Family, results: list[Result], flags: argparse.Namespace) -> list[_Entry]:
    import comfy.model_management

    from comfy_w6a8.nodes.patches import attention

    choice = attention.CHOICES[_ATTENTION.index(flags.attention)]
    contestants = Contestants(family, flags.size, comfy.model_management.get_torch_device(), flags.gguf)
    sized = (family, _wider(family, flags.size)) if flags.new_size else (family,)
    entries = []
    resident: list[Any] = []
    for name in dict.fromkeys(result.contestant for result in results):
        rows = [result for result in results if result.contestant == name]
        with _as_gap(*rows):
            patcher = contestants.load(name)
            if name in OURS or choice != attention.COMFYUI:
                attention.choose_attention(patcher, choice)
            comfyui.load_together([*resident, patcher])
            resident.append(patcher)
            inputs = [one.inputs(patcher, flags.size, flags.batch) for one in sized]
            entries += [_Entry(row, *(_pass_of(patcher, given, row) for given in inputs)) for row in rows]
    return entries


def measure(family: Family, flags: argparse.Namespace) -> list[Result]:
    import comfy.model_management

    results = [
        Result(name, backend)
        for name in TITLES
        if name in flags.contestants
        for backend in ("", *(flags.backend if name in OURS else ()))
    ]
    with _as_gap(*results), torch.inference_mode():
        _race(_enter(family, results, flags), flags.rounds)
        comfy.model_management.unload_all_models()
    gc.collect()
    return results


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--families", nargs="+", choices=ALL_MODELS, help="default: the main ones that come in the size")
    add("--contestants", nargs="+", choices=TITLES, help="default: all, and gguf only where it is found")
    add("--size", choices=_SIZES, default="real", help="whole has all blocks, and small runs on a CPU")
    add("--backend", nargs="+", default=[], help="also run the pack with these kernels forced, such as cuda/mma")
    add("--attention", choices=_ATTENTION, default="host", help="the same for every contestant")
    add("--gguf", type=Path, default=find_gguf(), help="ComfyUI-GGUF's folder, if it is not under custom_nodes")
    add("--rounds", type=int, default=7, help=f"timed passes of each; 3 where all take over {LONG_PASS_MS} ms")
    add("--batch", type=int, help="2 is a step with CFG. Default: the family's own")
    add("--new-size", action="store_true", help="also time the first passes of a slightly wider picture")
    add("--profile", type=int, nargs="?", const=20, default=0, metavar="N", help="list the pack's N largest kernels")
    add("--json", type=Path, help="write every figure and kernel here, after each family")
    flags = parser.parse_args(arguments)

    sized = [name for name, family in ALL_MODELS.items() if flags.size in family.sizes]
    flags.families = flags.families or [name for name in sized if name in FAMILIES]
    flags.contestants = flags.contestants or [name for name in TITLES if name != "gguf" or flags.gguf]
    if lacking := [name for name in flags.families if name not in sized]:
        parser.error(f"{', '.join(lacking)} does not come in the size {flags.size}")
    if flags.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if flags.size != "small" and not torch.cuda.is_available():
        parser.error(f"the {flags.size} size needs a CUDA GPU; try --size small")
    return flags


def run(flags: argparse.Namespace) -> dict[str, list[Result]]:
    by_family: dict[str, list[Result]] = {}
    for name in flags.families:
        began = time.perf_counter()
        results = by_family[name] = measure(ALL_MODELS[name], flags)
        step_tables.print_family(f"{ALL_MODELS[name].title} (took {time.perf_counter() - began:.0f} s)", results)
        for result in results:
            if flags.profile and result.contestant == "pack":
                step_tables.print_kernels(result, flags.profile)
        if flags.json:
            families = {family: list(map(dataclasses.asdict, rows)) for family, rows in by_family.items()}
            record = {
                "machine": machine(),
                "attention": flags.attention,
                "families": families,
                "ratios": step_tables.summary(by_family),
            }
            flags.json.write_text(json.dumps(record), encoding="utf-8")
    step_tables.print_summary(by_family)
    return by_family


def main() -> None:
    flags = parse()
    comfyui.start()
    import comfy.model_management

    if torch.cuda.is_available():  # as --highvram does: weights never move to RAM
        comfy.model_management.vram_state = comfy.model_management.VRAMState.HIGH_VRAM
    print(f"{machine()}; attention: {flags.attention}\n")
    run(flags)


if __name__ == "__main__":
    main()
