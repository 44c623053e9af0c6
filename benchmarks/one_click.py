"""Seconds and peak VRAM of Quantize Text Encoder, calibration and its check included, on a T5-XXL of random weights."""

from __future__ import annotations

import argparse
import tempfile
import time

import torch

from testbed import ballast, comfyui, random_encoders

from .timing import machine, print_table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vram", type=float, default=7.5, help="the GB left free: an 8 GB card's, beside its driver")
    parser.add_argument("--small", action="store_true", help="a model of width 256, for a CPU")
    arguments = parser.parse_args(argv)
    comfyui.start()
    import folder_paths

    from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeTextEncoder

    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        folder_paths.set_temp_directory(folder)
        config = random_encoders.SMALL_T5 if arguments.small else {}
        clip = random_encoders.t5_xxl("cuda" if on_gpu else "cpu", **config).load()
        held = ballast.leave_free(arguments.vram * 1e9) if on_gpu else 0
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        print(f"{machine()}; {clip.patcher.model_size() / 1e9:.2f} GB of weights in RAM\n", flush=True)

        began = time.perf_counter()
        shown = W6A8QuantizeTextEncoder.execute(clip=clip, auto_calibrate="always").ui
        seconds = time.perf_counter() - began

    print(*shown["text"], *shown.get("warnings", ()), "", sep="\n")
    peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if on_gpu else ()
    gigabytes = [f"{(peak - held) / 1e9:.2f}" for peak in peaks]
    print_table(["Seconds", "Peak VRAM in tensors, GB", "Reserved by torch"], [[f"{seconds:.1f}", *gigabytes]])


if __name__ == "__main__":
    main()
