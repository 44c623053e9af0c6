"""Seconds, VRAM and RAM of calibrating in one click, on random weights.

`t5` is Quantize Text Encoder on a T5-XXL, its check included. `flux1` is a loader's `calibrate` on a whole Flux.1 in
BF16, from its file into the cache, and then the same load again.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from testbed import ballast, comfyui, random_encoders

from .job import files
from .timing import machine, print_table

Work = dict[str, Callable[[], Any]]  # nodes that are ready to run, by the name of their row


def _t5(folder: Path, arguments: argparse.Namespace) -> Work:
    from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeTextEncoder

    clip = random_encoders.t5_xxl(files.DEVICE, **(random_encoders.SMALL_T5 if arguments.small else {})).load()
    print(f"{clip.patcher.model_size() / 1e9:.2f} GB of weights in RAM")
    node = partial(W6A8QuantizeTextEncoder.execute, clip=clip, auto_calibrate="always", budget=arguments.budget)
    return {"Quantize Text Encoder": node}


def _flux1(folder: Path, arguments: argparse.Namespace) -> Work:
    import folder_paths

    from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader

    module = files.diffusion_model("flux1", arguments.small, depth=19, depth_single_blocks=38)
    path = folder / "flux1.safetensors"
    files.write(path, files.state_of(module, files.dense, torch.bfloat16), small=False)
    print(f"{path.stat().st_size / 1e9:.2f} GB of weights in a file")
    folder_paths.add_model_folder_path("diffusion_models", str(folder), is_default=True)
    os.environ["COMFY_W6A8_LOAD_CACHE"] = str(folder / "cache")
    node = partial(W6A8ModelLoader.execute, unet_name=path.name, calibrate=True, budget=arguments.budget)
    return {"Loader with calibrate": node, "The same again": node}


@contextlib.contextmanager
def _watching_ram() -> Iterator[list[int]]:
    """Samples of this process's RAM, without the files that it maps."""
    samples, has_ended = list[int](), threading.Event()

    def watch() -> None:
        while not (samples and has_ended.wait(0.05)):
            memory = psutil.Process().memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield samples
        finally:
            has_ended.set()


def _measured(node: Callable[[], Any], ballast_bytes: int) -> list[str]:
    gc.collect()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    with _watching_ram() as ram:
        began = time.perf_counter()
        shown = node().ui
        seconds = time.perf_counter() - began

    print("", *shown["text"], *shown.get("warnings", ()), "", sep="\n", flush=True)
    vram = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if on_gpu else ()
    return [f"{seconds:.1f}", *(f"{peak / 1e9:.2f}" for peak in (max(ram), *(one - ballast_bytes for one in vram)))]


def main(argv: list[str] | None = None) -> None:
    models = {"t5": _t5, "flux1": _flux1}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models, default="t5")
    parser.add_argument("--vram", type=float, default=7.5, help="the GB left free: an 8 GB card's, beside its driver")
    parser.add_argument("--budget", default="", help="such as 5.5bpw, for which the layers' costs are measured too")
    parser.add_argument("--folder", help="for the files, which take 35 GB with flux1. They are deleted afterwards")
    parser.add_argument("--small", action="store_true", help="a model of width 256, for a CPU")
    arguments = parser.parse_args(argv)
    comfyui.start(dynamic_vram=arguments.model == "flux1")
    import folder_paths

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, torch.inference_mode():
        folder_paths.set_temp_directory(folder)
        print(machine())
        work = models[arguments.model](Path(folder).resolve(), arguments)
        held = ballast.leave_free(arguments.vram * 1e9) if torch.cuda.is_available() else 0
        rows = [[name, *_measured(node, held)] for name, node in work.items()]
    print_table(["Work", "Seconds", "Peak RAM, GB", "Peak VRAM in tensors, GB", "Reserved by torch"], rows)


if __name__ == "__main__":
    main()
