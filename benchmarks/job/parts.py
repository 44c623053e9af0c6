"""What the benchmark measures. Each part writes its files, starts its processes and prints its tables."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from testbed import ballast, comfyui, stored_weights
from testbed.metrics import relative_error

from ..timing import print_table
from . import files, tables, workflows
from .process import Card, ComfyError, Process

Sources = Mapping[str, Callable[[], files.State]]  # by path under ComfyUI's `models`
Results = dict[str, Any]

_RAM_DISK = Path("/dev/shm")
_NO_CACHE = {"COMFY_W6A8_LOAD_CACHE": "off"}
_STORES: dict[str, files.Store] = {
    "BF16": files.dense,
    "FP8": stored_weights.scaled_fp8,
    "INT8": stored_weights.int8_convrot,
    "Q8_0": stored_weights.q8_0,
}


class Setup(NamedTuple):
    flags: argparse.Namespace
    scratch: Path

    @property
    def card(self) -> Card:
        return Card(int(self.flags.card * 2**30), int(self.flags.free * 1e9))

    @property
    def base(self) -> Path:
        """ComfyUI's folder for models, outputs and logs. The load cache lies on its drive."""
        return self.scratch / "base"

    @property
    def caches(self) -> Path:
        return self.scratch / "caches"

    def latent(self, run: Results) -> torch.Tensor:
        (saved,) = run["shown"]["save"]["latents"]
        return load_file(self.base / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"]


def _source_folder(setup: Setup, gigabytes: float, cleanup: contextlib.ExitStack) -> Path:
    """A RAM disk reads as the page cache does, and leaves the drive to the load cache."""
    if setup.flags.folder:
        return setup.flags.folder.resolve() / ("small" if setup.flags.small else "real")
    has_room = not setup.flags.small and _RAM_DISK.is_dir() and shutil.disk_usage(_RAM_DISK).free > gigabytes * 1e9
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=_RAM_DISK if has_room else setup.scratch)))


@contextlib.contextmanager
def _started(
    setup: Setup, sources: Sources, gigabytes: float, environments: Mapping[str, dict[str, str]]
) -> Iterator[dict[str, Process]]:
    """A process for each of `environments`. They import ComfyUI while the files are written, and then lie idle."""
    common = {name: str(setup.caches / name) for name in ("COMFY_W6A8_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}
    paths = (setup.scratch if setup.flags.small else None, comfyui.find(), os.environ.get("PYTHONPATH"))
    common["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)

    with contextlib.ExitStack() as cleanup:
        began, processes = time.perf_counter(), {}
        for name in ("custom_nodes", "user"):
            (setup.base / name).mkdir(parents=True)
        cleanup.callback(shutil.rmtree, setup.base)
        cleanup.callback(ballast.release)
        for name, environment in environments.items():
            processes[name] = Process(name, setup.base, common | environment)
            cleanup.callback(processes[name].kill)
            if setup.flags.logs:
                cleanup.callback(shutil.copy, processes[name].log, setup.flags.logs)

        folder = _source_folder(setup, gigabytes, cleanup)
        for name, make in sources.items():
            path, link = folder / name, setup.base / "models" / name
            for parent in (path.parent, link.parent):
                parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                files.write(path, make(), setup.flags.small)
            link.symlink_to(path)
        written = time.perf_counter() - began

        for process in processes.values():
            process.wait_for_imports()
        print(f"Files in {folder} after {written:.0f} s, ComfyUI after {time.perf_counter() - began:.0f} s\n")
        yield processes


def _whole_job(
    setup: Setup, title: str, sources: Sources, gigabytes: float, workflow: Callable[..., workflows.Workflow]
) -> Results:
    flags = setup.flags
    results: Results = {}
    shutil.rmtree(setup.caches, ignore_errors=True)
    environments = {f"{title}-{side}": _NO_CACHE if side == "uncached" else {} for side in ("before", *flags.sides)}

    with _started(setup, sources, gigabytes, environments) as processes:
        # A user has run the stock loaders before: the libraries are in the page cache, and their kernels compiled.
        before, *others = processes.values()
        tables.print_start(before.begin(False, setup.card))
        before.run(workflow(False, flags.small, seed=0, steps=2))
        before.end()

        for side, process in zip(flags.sides, others, strict=True):
            is_pack = side != "stock"
            try:
                start = process.begin(is_pack, setup.card)
                first = process.run(workflow(is_pack, flags.small, seed=1), flags.profile == "first" and is_pack)
                following = process.run(workflow(is_pack, flags.small, seed=2))
                if flags.profile == "next" and is_pack:
                    print(process.run(workflow(is_pack, flags.small, seed=3), True)["profile"])
            except ComfyError as error:
                results[side] = {"failure": str(error)}
            else:
                process.end()
                results[side] = {"start": start, "first": first, "next": following, "peak_ram": process.peak_ram}
                if not setup.latent(first).isfinite().all():
                    results[side]["failure"] = "its latent is not finite"
            tables.print_side(side, results[side])

    tables.print_job(title, results)
    return results


def flux(setup: Setup) -> Results:
    small, (model, t5, clip) = setup.flags.small, workflows.FLUX_FILES
    text_width = files.SMALL_TEXT_WIDTH if small else 4096
    module = files.diffusion_model("flux1", small, depth=19, depth_single_blocks=38, context_in_dim=text_width)
    sources: Sources = {
        f"diffusion_models/{model}": partial(files.state_of, module, stored_weights.int8_convrot, torch.bfloat16),
        f"text_encoders/{t5}": partial(files.t5, "t5_config_xxl.json", small),
        f"text_encoders/{clip}": files.clip_l,
    }
    return _whole_job(setup, "Flux.1", sources, 18, workflows.flux)


def wan(setup: Setup) -> Results:
    small = setup.flags.small
    module = files.diffusion_model("wan", small, num_layers=40, text_dim=files.SMALL_TEXT_WIDTH if small else 4096)
    sources = {f"text_encoders/{workflows.WAN_ENCODER}": partial(files.umt5, small)}
    for seed, (noise, name) in enumerate(workflows.WAN_MODELS.items()):
        sources[f"diffusion_models/{name}"] = partial(files.state_of, module, _STORES["FP8"], torch.float16, seed)
        sources[f"loras/{workflows.WAN_LORAS[noise]}"] = partial(files.lora, module, seed)
    return _whole_job(setup, "Wan2.2", sources, 38, workflows.wan)


def quantize(setup: Setup) -> Results:
    """The loader's whole time, with the cache off, once a shorter model has had the kernels compiled."""
    depths = {"short": (1, 1), "long": (4, 8)}
    modules = {
        length: files.diffusion_model("flux1", setup.flags.small, depth=double, depth_single_blocks=single)
        for length, (double, single) in depths.items()
    }
    names = {
        (kind, length): f"flux_{length}_{kind}.{'gguf' if kind == 'Q8_0' else 'safetensors'}"
        for kind in _STORES
        for length in depths
    }
    sources = {
        f"diffusion_models/{name}": partial(files.state_of, modules[length], _STORES[kind], torch.bfloat16)
        for (kind, length), name in names.items()
    }
    shapes = modules["long"].state_dict()
    weights = sum(like.numel() for name, like in shapes.items() if files.is_block_matrix(name, like))

    results = {}
    with _started(setup, sources, 17, {"quantize": _NO_CACHE}) as processes:
        process = processes["quantize"]
        process.begin(True, setup.card)
        for kind in _STORES:
            process.run(workflows.quantize(names[kind, "short"]))
            run = process.run(workflows.quantize(names[kind, "long"]), bool(setup.flags.profile))
            results[kind] = run | {"weights_a_second": weights / run["nodes"]["load model"]}
            tables.print_run(kind, run)

    rows = [[k, f"{r['nodes']['load model']:.2f}", f"{r['weights_a_second'] / 1e9:.2f}"] for k, r in results.items()]
    print_table([f"Quantizing {weights / 1e9:.2f} G weights on load, from", "Seconds", "G weights/s"], rows)
    return results


def error(setup: Setup) -> Results:
    """One pass of an INT8 file that fits the card, against the dense model in float32."""
    small, names = setup.flags.small, {kind: f"flux_error_{kind}.safetensors" for kind in ("BF16", "INT8")}
    module = files.diffusion_model("flux1", small, depth=2, depth_single_blocks=4, context_in_dim=768)
    sources: dict[str, Callable[[], files.State]] = {
        f"diffusion_models/{name}": partial(files.state_of, module, _STORES[kind], torch.bfloat16, repeated=False)
        for kind, name in names.items()
    }
    sources[f"text_encoders/{workflows.FLUX_FILES[2]}"] = files.clip_l

    errors = {}
    with _started(setup, sources, 5, {"error": {}}) as processes:
        process = processes["error"]
        process.begin(True, setup.card)
        expected = setup.latent(process.run(workflows.one_pass(False, names["BF16"], small, in_float32=True)))
        for side in ("stock", "pack"):
            run = process.run(workflows.one_pass(side == "pack", names["INT8"], small))
            errors[side] = relative_error(setup.latent(run), expected)
            tables.print_run(side, run)

    row = [f"{errors['stock']:.3%}", f"{errors['pack']:.3%}", f"{errors['pack'] / errors['stock']:.3f}"]
    print_table(["Error of an INT8 file: stock", "Pack", "Of stock's"], [row])
    return errors


PARTS: dict[str, Callable[[Setup], Results]] = {"flux": flux, "wan": wan, "quantize": quantize, "error": error}
