"""Step error and PSNR of a small trained Flux in each format, against float32."""

from __future__ import annotations

import argparse
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from torch import Tensor

from comfy_w6a8.kernels import cache
from comfy_w6a8.ops.calibration.stats_file import CalibrationFile
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.reports.format_comparison import RIVALS
from comfy_w6a8.ops.sources import open_source
from testbed import comfyui

from . import small_flux
from .timing import machine, print_table

_ORIGINAL = "original.safetensors"
_LABEL_WIDTH, _SIDE = 190, 64
_GAIN = 20  # of the differences on the sheet


class Loaded(NamedTuple):
    model: Any
    nbytes: float  # of its weights


class Contestants:
    """Each method gives the model in one format. `folder` is where ComfyUI looks for diffusion models."""

    def __init__(self, folder: Path, calibration_seed: int) -> None:
        self._folder, self._calibration_seed = folder, calibration_seed
        self._source = open_source(folder / _ORIGINAL)
        self._plan = make_plan(self._source, Options())

    def _file_bytes(self, model: Any) -> int:
        """The model computes in float32, but a file holds its dense tensors in 16 bits."""
        tensors = model.model.diffusion_model.state_dict()
        return sum(t.numel() * 2 if name in self._source.tensors and t.is_floating_point() else t.nbytes
                   for name, t in tensors.items())  # fmt: skip

    def weights_only(self, name: str | None) -> Loaded:
        """In the stock loader, with the same layers rounded as the pack rounds. None: with none of them."""
        import comfy.sd

        state = {key: entry.read().float() for key, entry in self._source.tensors.items()}
        nbytes = 2.0 * sum(tensor.numel() for tensor in state.values())
        if name:
            for key in self._plan.conversions():
                state[key] = RIVALS[name].rounded(state[key])
                nbytes -= state[key].numel() * (2 - RIVALS[name].bits / 8)
        return Loaded(comfy.sd.load_diffusion_model_state_dict(state), nbytes)

    def loader(self, file: str = _ORIGINAL, share: float = 0, **inputs: Any) -> Loaded:
        """`share` is a budget, over the size of the W6A8 file."""
        from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader

        budget = f"{int(share * self._plan.file_size(self._source))} bytes" if share else ""
        model = W6A8ModelLoader.execute(unet_name=file, budget=budget, cache="off", **inputs).result[0]
        return Loaded(model, self._file_bytes(model))

    def _converted(self, options: Options, **inputs: Any) -> Loaded:
        path = self._folder / f"{options.format}.safetensors"
        Conversion(self._source, make_plan(self._source, options), options).write(path)
        return self.loader(path.name, **inputs)

    def from_int8(self, **inputs: Any) -> Loaded:
        (self._folder / "int8.safetensors").unlink(missing_ok=True)
        return self._converted(Options(format="int8"), format="w6a8", **inputs)

    def on_own_prompts(self) -> Loaded:
        from comfy_w6a8.nodes.calibration import recording

        model, path = _on_device(self.weights_only(None).model), self._folder / "calibration.safetensors"
        network = model.model.diffusion_model
        with recording.listening(network, model.load_device) as recorder:
            small_flux.Pictures([self._calibration_seed]).sample(model)
        recording.add_to_file(path, recorder, network, {})
        return self._converted(Options(calibration=(CalibrationFile.at(path),)))

    def by_name(self) -> dict[str, Callable[[], Loaded]]:
        loader = partial(self.loader, effort="best")  # as on a GPU
        calibrated = partial(loader, calibrate=True)
        return {
            "INT8 convrot": partial(loader, format="int8"),
            "W6A8": loader,
            "W6A8, calibrate": calibrated,
            "W6A8, own prompts": self.on_own_prompts,
            "W6A8 from INT8": partial(self.from_int8, effort="best"),
            "Budget 100%": partial(loader, share=1),
            "Budget 100%, calibrate": partial(calibrated, share=1),
            "Budget 85%": partial(loader, share=0.85),
            "Budget 85%, calibrate": partial(calibrated, share=0.85),
            "W5A8": partial(loader, format="w5a8"),
            "W5A8, calibrate": partial(calibrated, format="w5a8"),
            "W4A8": partial(loader, format="w4a8"),
            "W4A8, calibrate": partial(calibrated, format="w4a8"),
            **{name: partial(self.weights_only, name) for name in ("FP8", "GGUF Q6_K", "GGUF Q5_1")},
        }


def _on_device(model: Any) -> Any:
    import comfy.model_management

    comfy.model_management.unload_all_models()
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    return model


def _reference(weights: Path, pictures: small_flux.Pictures, original: Callable[[], Loaded]) -> small_flux.Path:
    """It is kept in the pack's cache folder, under a digest of all that it depends on."""
    digest = hashlib.sha256(weights.read_bytes() + machine().encode())
    for tensor in (pictures.noise, pictures.tokens, pictures.pooled, pictures.sigmas):
        digest.update(tensor.numpy().tobytes())
    path = cache.folder() / f"pictures-{digest.hexdigest()[:16]}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(pictures.sample(_on_device(original().model))._asdict(), path)
    return small_flux.Path(**load_file(path))


def _strip(pixels: Tensor) -> Image.Image:
    """[B, 3, H, W] from 0 to 1, side by side."""
    return Image.fromarray(pixels.clamp(0, 1).mul(255).round().byte().permute(2, 0, 3, 1).flatten(1, 2).numpy())


def _write_sheet(path: Path, reference: Tensor, rows: dict[str, Tensor]) -> None:
    """Half of the photographs. In each row: the pictures, then their differences from float32."""
    shown, rows = slice(0, small_flux.PHOTOGRAPHS, 2), {"float32": reference} | rows
    expected = small_flux.to_pixels(reference[shown]) / 2 + 0.5
    sheet = Image.new("RGB", (_LABEL_WIDTH + 2 * len(expected) * _SIDE, len(rows) * _SIDE), "white")
    draw = partial(ImageDraw.Draw(sheet).text, fill="black", font_size=14)
    for index, (name, latent) in enumerate(rows.items()):
        got, top = small_flux.to_pixels(latent[shown]) / 2 + 0.5, index * _SIDE
        if index:
            name += f"\n{small_flux.psnr(latent, reference).mean():.1f} dB"
            got = torch.cat([got, (got - expected).abs() * _GAIN])
        sheet.paste(_strip(got), (_LABEL_WIDTH, top))
        draw((6, top + _SIDE // 2), name, anchor="lm")
    middle = _LABEL_WIDTH + 3 * len(expected) * _SIDE // 2
    draw((middle, _SIDE // 2), f"Difference from float32, times {_GAIN}", anchor="mm")
    sheet.save(path, quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="as benchmarks.train_small_flux writes them")
    parser.add_argument("--only", default="", help="only the formats whose names match this regular expression")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gives twelve pictures")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--sheet", type=Path, help="write the pictures to this image file")
    parser.add_argument("--on-sheet", default="", help="only the formats whose names match this go there")
    arguments = parser.parse_args()
    comfyui.start()
    import comfy.model_management
    import folder_paths
    from comfy.cli_args import args

    args.fp32_unet = comfy.model_management.FORCE_FP32 = True  # or the rounding of BF16 would be measured too
    pictures, rows, latents = small_flux.Pictures(arguments.seeds, arguments.steps), [], {}
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        shutil.copyfile(arguments.weights, Path(folder, _ORIGINAL))
        folder_paths.add_model_folder_path("diffusion_models", folder, is_default=True)
        folder_paths.set_temp_directory(folder)
        contestants = Contestants(Path(folder), calibration_seed=max(arguments.seeds) + 1)
        reference = _reference(arguments.weights, pictures, partial(contestants.weights_only, None))
        for name, load in contestants.by_name().items():
            if re.search(arguments.only, name):
                model, nbytes = load()
                latents[name] = pictures.sample(_on_device(model)).latents[-1]
                error = f"{pictures.step_error(model, reference):.5f}"
                decibels = small_flux.psnr(latents[name], reference.latents[-1])
                rows.append([name, f"{nbytes / 1e6:.1f}", error, f"{decibels.mean():.1f}", f"{decibels.min():.1f}"])
    if not rows:
        raise SystemExit(f"No format's name matches {arguments.only!r}. Case matters.")
    print(f"{machine()}; {len(pictures.noise)} pictures\n")
    print_table(["Format", "MB", "Step error", "Mean PSNR, dB", "Worst picture"], rows)
    if arguments.sheet:
        chosen = {name: latent for name, latent in latents.items() if re.search(arguments.on_sheet, name)}
        _write_sheet(arguments.sheet, reference.latents[-1], chosen)


if __name__ == "__main__":
    main()
