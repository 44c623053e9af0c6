"""End-to-end error of small trained models in each format, on inputs that calibration never saw."""

from __future__ import annotations

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout, QuantizedTensor
from torch import Tensor, nn

from comfy_w6a8.kernels import codec, eager
from comfy_w6a8.ops.calibration import sensitivity, stats_file
from comfy_w6a8.ops.calibration.recorder import Recorder
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import INT8, Entry, Format
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan, size_range
from comfy_w6a8.ops.quantize.quantizer import rotation_for
from comfy_w6a8.ops.reports import format_comparison
from comfy_w6a8.ops.sources import Source
from testbed.metrics import relative_error

from .timing import machine, print_table
from .trained_models import SUBJECTS, Subject


class Rounded(NamedTuple):
    weight: Tensor  # as the format holds it, in float32
    nbytes: float
    int8_activations: bool


Head = Callable[[Tensor], Tensor]  # from final hidden states to logits
Method = Callable[[Source], dict[str, Rounded]]


def _weights(source: Source) -> Iterator[tuple[str, Tensor]]:
    return ((name.removesuffix(".weight"), entry.read()) for name, entry in source.tensors.items())


def _rival(name: str, source: Source) -> dict[str, Rounded]:
    rival = format_comparison.RIVALS[name]
    return {layer: Rounded(rival.rounded(w), w.numel() * rival.bits / 8, False) for layer, w in _weights(source)}


def _kitchen(layout: str, source: Source, **settings: object) -> dict[str, Rounded]:
    results = {}
    for layer, weight in _weights(source):
        held = QuantizedTensor.from_float(weight, layout, convrot_groupsize=rotation_for(weight.shape[1]), **settings)
        results[layer] = Rounded(held.dequantize(), sum(t.nbytes for t in held.state_dict("").values()), True)
    return results


def _decoded(tensors: dict[str, Tensor], layer: str, chosen: Format, shape: tuple[int, ...]) -> Tensor:
    """By comfy-kitchen, as a stock ComfyUI would read the file."""
    codes = tensors[f"{layer}.weight"]
    if isinstance(chosen, INT8):
        return codec.rotate(codes * tensors[f"{layer}.weight_scale"], chosen.rotation)
    params = AsymW4A8Int8Layout.Params(
        scale=tensors[f"{layer}.weight_s_rel"], s_channel=tensors[f"{layer}.weight_s_channel"],
        codebook=tensors.get(f"{layer}.weight_codebook"), group_size=chosen.group_size,
        convrot_groupsize=chosen.rotation, orig_dtype=torch.float32, orig_shape=shape,
    )  # fmt: skip
    return AsymW4A8Int8Layout.dequantize(codes, params)


def packed_weights(options: Options, source: Source) -> dict[str, Rounded]:
    plan = make_plan(source, options)
    tensors = dict(Conversion(source, plan, options).tensors())
    results = {layer: Rounded(weight, weight.nbytes, False) for layer, weight in _weights(source)}
    for planned, chosen in plan.conversions().values():
        results[planned.name] = Rounded(
            _decoded(tensors, planned.name, chosen, planned.shape), chosen.nbytes(*planned.shape), True
        )
    return results


def _calibrated(record: Callable[[], Path], options: Options, source: Source) -> dict[str, Rounded]:
    return packed_weights(replace(options, calibration=(stats_file.CalibrationFile.at(record()),)), source)


def _methods(source: Source, own: Callable[[], Path], built_in: Callable[[], Path] | None) -> dict[str, Method]:
    size = make_plan(source, Options()).file_size(source)
    budgets = {"of group 16": size, "15% smaller": size * 85 // 100}
    return {
        "kitchen W6A8, group 16": partial(_kitchen, "AsymW4A8Int8Layout", bits=6),
        "without data, group 16": partial(packed_weights, Options(effort="best")),
        **({"built-in prompts, group 16": partial(_calibrated, built_in, Options())} if built_in else {}),
        "calibrated, group 16": partial(_calibrated, own, Options()),
        "calibrated, group 32": partial(_calibrated, own, Options(group_size=32)),
        **{
            f"calibrated, budget {name}": partial(_calibrated, own, Options(budget=budget, in_loader=True))
            for name, budget in budgets.items()
            if budget >= size_range(source, Options())[0]
        },
        "kitchen INT8 convrot": partial(_kitchen, "TensorWiseINT8Layout", per_channel=True, convrot=True),
        "FP8, weights only": partial(_rival, "FP8"),
        "INT6 group 32, weights only": partial(_rival, "INT6 group 32"),
        **{f"{name}, weights only": partial(_rival, name) for name in format_comparison.RIVALS if "GGUF" in name},
        "kitchen W4A8": partial(_kitchen, "AsymW4A8Int8Layout"),
    }


def rounded_forward(rounded: Rounded, bias: Tensor | None, x: Tensor) -> Tensor:
    if rounded.int8_activations:
        rotation = rotation_for(x.shape[-1]) or 0
        values, scales = eager.quantize_activations(x.flatten(0, -2), rotation)
        x = codec.rotate(values * scales[:, None], rotation).view_as(x)
    return nn.functional.linear(x, rounded.weight, bias)


def _record(subject: Subject, inputs: list[Tensor], layers: dict[str, nn.Linear], path: Path) -> Path:
    if path.exists():
        return path
    recorder = Recorder({name: layer.in_features for name, layer in layers.items()}, torch.device("cpu"))
    with recorder.listening(layers):
        subject.run(inputs)
    shapes = {name: layer.weight.shape for name, layer in layers.items()}
    few = [inputs[0][:1] if inputs[0].is_floating_point() else inputs[0][:4]]  # about 200 tokens
    costs = sensitivity.measure(layers, recorder.sums, lambda: [subject.run(few)], lambda done, total: None)
    stats_file.add_run(path, shapes, {}, recorder.sums, recorder.rows, sensitivities=costs)
    return path


def divergence(head: Head, original_head: Head, got: Tensor, expected: Tensor) -> float:
    """The mean KL divergence of the next-token distributions, in nats."""
    total = 0.0
    for ours, theirs in zip(got.split(256), expected.split(256), strict=True):
        ours, theirs = head(ours).log_softmax(dim=1), original_head(theirs).log_softmax(dim=1)
        total += float((theirs.exp() * (theirs - ours)).sum())
    return total / len(got)


def measure(subject: Subject, folder: Path, only: str) -> None:
    layers = {name: module for name, module in subject.network.named_modules() if isinstance(module, nn.Linear)}
    source = Source("model", {f"{name}.weight": Entry.of(layer.weight.detach()) for name, layer in layers.items()})
    own = partial(_record, subject, subject.calibration, layers, folder / "own.safetensors")
    built_in = partial(_record, subject, subject.built_in, layers, folder / "built_in.safetensors")
    sets = {title: inputs for title, inputs in (("Held out", subject.held_out), ("Prompts", subject.prompts)) if inputs}
    expected, results = [subject.run(inputs) for inputs in sets.values()], {}
    for name, method in _methods(source, own, built_in if subject.built_in else None).items():
        if re.search(only, name):
            for module in layers.values():
                vars(module).pop("forward", None)
            rounded = method(source)
            for layer, module in layers.items():
                vars(module)["forward"] = partial(rounded_forward, rounded[layer], module.bias)
            got = [subject.run(inputs) for inputs in sets.values()]
            figures = list(map(relative_error, got, expected))
            figures += [divergence(subject.head, subject.head, got[0], expected[0])] if subject.head else []
            bits = 8 * sum(r.nbytes for r in rounded.values()) / sum(r.weight.numel() for r in rounded.values())
            results[name] = bits, figures
    if not results:
        raise SystemExit(f"No method's name matches {only!r}. Case matters.")
    _, first = next(iter(results.values()))
    print_table(
        ["Method", "Bits", *sets, *(["KL"] if subject.head else [])],
        [
            [name, f"{bits:.2f}", *(f"{f:.4f} ({f / base:.2f})" for f, base in zip(figures, first, strict=True))]
            for name, (bits, figures) in results.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--only", default="", help="only the methods whose names match this regular expression")
    arguments = parser.parse_args()
    print(f"{machine()}; relative L2 error of the final hidden state, and in brackets against the first row\n")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            subject = SUBJECTS[name]()
            print(f"{name}\n")
            measure(subject, Path(folder), arguments.only)


if __name__ == "__main__":
    main()
