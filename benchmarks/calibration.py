"""What calibration costs: sampling with and without recording, and the speed of GPTQ. Weights are random."""

from __future__ import annotations

import argparse
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from comfy_w6a8.ops.calibration.stats_file import CalibrationFile
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source
from testbed import comfyui, random_models

from .timing import machine, print_table, wall_time


def _sample(model: Any, side: int, steps: int) -> None:
    import comfy.sample

    inputs = random_models.flux_inputs(model, side, 512)
    text = [[inputs["c_crossattn"], {"pooled_output": inputs["y"]}]]
    noise = torch.randn(inputs["x"].shape)  # only new rows count
    comfy.sample.sample(model, noise, steps, 1.0, "euler", "simple", text, text, noise * 0, disable_pbar=True, seed=0)


def _recording(title: str, model: Any, side: int, steps: int) -> None:
    from comfy_w6a8.nodes.definitions import calibrate

    def cost(count: int) -> list[float]:
        subjects = (model, calibrate.record(model, "benchmark"))
        return [wall_time(partial(_sample, subject, side, count), 3, 1).p50 for subject in subjects]

    (plain, recorded), (plain_once, recorded_once) = cost(steps), cost(1)
    each_step = (recorded - plain - recorded_once + plain_once) / max(steps - 1, 1)
    times = (plain, recorded, each_step, recorded_once - plain_once - each_step)
    print(f"{title}, {steps} steps, {side} x {side} latent; recording includes adding the run to the file\n")
    print_table(
        ["Sampling, ms", "Recording, ms", "Added to each step", "Added once", "Ratio", "Of the steps alone"],
        [[*(f"{time:.1f}" for time in times), f"{recorded / plain:.2f}x", f"{1 + each_step * steps / plain:.2f}x"]],
    )


def _convert(conversion: Conversion) -> None:
    list(conversion.tensors(copies=False))


def _quantizing(state: dict[str, Tensor], statistics: Path) -> None:
    source, rows = Source("random weights", {name: Entry.of(tensor) for name, tensor in state.items()}), []
    for group_size in (16, 32):
        options = Options(group_size, keep="_mod|modulation", calibration=(CalibrationFile.at(statistics),))
        plan = make_plan(source, options)
        weights = sum(math.prod(planned.shape) for planned in plan.layers if planned.calibrated)
        seconds = wall_time(partial(_convert, Conversion(source, plan, options)), 2, 0).p50 / 1e3
        rows.append([group_size, f"{weights / 1e6:.0f}", f"{seconds:.2f}", f"{weights / seconds / 1e9:.3f}"])
    print(f"From RAM to RAM, with reading the statistics ({statistics.stat().st_size / 1e6:.0f} MB)\n")
    print_table(["Group size", "M weights", "Seconds", "G weights/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--small", action="store_true", help="a model of width 256, for a CPU")
    parser.add_argument("--dense-only", action="store_true", help="skip the W6A8 model, whose kernels must be tuned")
    parser.add_argument("--dynamic-vram", action="store_true")
    arguments = parser.parse_args()
    comfyui.start(arguments.dynamic_vram)
    import comfy.sd
    import folder_paths

    from comfy_w6a8.nodes.definitions import quantizers
    from comfy_w6a8.nodes.loading import conversions

    module = random_models.flux_module(**({} if arguments.small else random_models.FLUX_WIDTH))
    state = random_models.randomise(module, torch.bfloat16, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"{machine()}; {'a small Flux' if arguments.small else 'Flux width, 2 double and 4 single blocks'}\n")
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        folder_paths.set_output_directory(folder)
        dense, side = comfy.sd.load_diffusion_model_state_dict(dict(state)), 16 if arguments.small else 128
        _recording("BF16", dense, side, arguments.steps)
        _quantizing(state, next(Path(folder).rglob("*.safetensors")))
        if not arguments.dense_only:
            _recording("W6A8", quantizers.quantize_loaded(dense, conversions.options_from()), side, arguments.steps)


if __name__ == "__main__":
    main()
