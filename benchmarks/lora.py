"""Error and time of LoRAs from the stock loader, and the time of mixed and INT8 models. The LoRAs are random."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_w6a8 import kernels
from comfy_w6a8.ops.planning.options import Options
from testbed import comfyui, flux, random_models
from testbed.conversion import converted
from testbed.metrics import relative_error

from .timing import Time, machine, print_table, wall_time

SHARE = 0.05  # of a weight's norm
KINDS = {
    "LoRA, rank 32": ("lora", 32),
    "LoRA, rank 256": ("lora", 256),
    "LoKr, factor 8": ("lokr", 8),
    "DoRA, rank 32": ("dora", 32),
}
PROMPTS = (
    "a red fox in deep snow at dawn, long lens, soft light",
    "an old lighthouse keeper repairs a brass lamp while a storm gathers over the sea",
    "rain on a tin roof, distant thunder, and a slow double bass",
    "a crowded night market with paper lanterns, steam rising from the food stalls",
)


def _errors(
    title: str, exact: Any, ours: dict[str, Any], loras: dict[str, dict[str, Tensor]], run: Callable[[Any], Tensor]
) -> None:
    import comfy.sd

    def add(subject: Any, lora: dict[str, Tensor]) -> Any:
        is_clip = hasattr(subject, "patcher")
        return comfy.sd.load_lora_for_models(*((None, subject) if is_clip else (subject, None)), lora, 1.0, 1.0)[
            is_clip
        ]

    plain = run(exact)
    without = {name: relative_error(run(model), plain) for name, model in ours.items()}
    rows = [["none", "", *(f"{error:.4f}" for error in without.values())]]
    for kind, lora in loras.items():
        expected = run(add(exact, lora))
        errors = {name: relative_error(run(add(model, lora)), expected) for name, model in ours.items()}
        cells = (f"{error:.4f} ({error / without[name]:.2f})" for name, error in errors.items())
        rows.append([kind, f"{relative_error(plain, expected):.4f}", *cells])
    print(f"{title}: output error against float32 with the same LoRA, and its ratio to that with none\n")
    print_table(["LoRA", "Its effect", *ours], rows)


def _pass_of(model: Any) -> Callable[[], Tensor]:
    return partial(model.model.apply_model, **random_models.flux_inputs(model, flux.SIDE, flux.TOKENS))


def _loaded(model: Any) -> Callable[[], Tensor]:
    import comfy.model_management

    comfy.model_management.load_models_gpu([model])
    return _pass_of(model)


def flux_errors(source: flux.Flux, mixed: dict[str, Tensor], loras: dict[str, dict[str, Tensor]]) -> None:
    def prediction(model: Any) -> Tensor:
        work: Any = _loaded(model)
        return (work.keywords["x"] - work()).cpu()  # without the input, which every model passes on alike

    ours = {"Uniform": source.pack(), "Mixed, 15% smaller": source.pack(mixed)}
    _errors(flux.TITLE, source.dense(torch.float32), ours, loras, prediction)


def t5_errors(path: str) -> None:
    import comfy.sd
    import comfy.utils

    from comfy_w6a8.nodes.host import compat

    state = {name: t for name, t in comfy.utils.load_torch_file(path).items() if not name.startswith("decoder.")}
    load = partial(comfy.sd.load_text_encoder_state_dicts, clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    layers = {
        f"text_encoders.t5base.transformer.{name.removesuffix('.weight')}": weight
        for name, weight in state.items()
        if ".block." in name and weight.dim() == 2 and "relative_attention" not in name
    }
    _errors(
        "T5-base encoder",
        load([dict(state)], model_options={"dtype": torch.float32}),
        {"Uniform": flux.adopted(load([converted(state)], model_options=compat.text_encoder_options()))},
        {title: random_models.ADAPTERS[kind](layers, rank, SHARE) for title, (kind, rank) in KINDS.items()},
        lambda clip: torch.cat([clip.encode_from_tokens(clip.tokenize(text)) for text in PROMPTS], dim=1),
    )


def _forced(backend: str, work: Callable[[], Tensor]) -> Tensor:
    with kernels.use_backend(backend):
        return work()


def flux_times(source: flux.Flux, smaller: dict[str, Tensor], loras: dict[str, dict[str, Tensor]]) -> None:
    # Each has a network of its own, so that all are loaded at once and can take turns.
    int8, lora = converted(source.state, Options(format="int8")), next(iter(loras))
    models = {"No LoRA": source.pack()} | {title: flux.with_stock_lora(source.pack(), loras[title]) for title in loras}
    models["Budget 15% smaller"], models["Budget 15% larger"] = (
        source.pack(smaller),
        source.pack(source.with_budget(1.15)),
    )
    models["INT8"], models["INT8, stock ComfyUI"] = source.pack(int8), source.stock(int8)
    comfyui.load_together(list(models.values()))
    works = {name: _pass_of(model) for name, model in models.items()}
    if flux.ON_GPU:
        works |= {f"{name}, on cuda/mma": partial(_forced, "cuda/mma", works[name]) for name in ("No LoRA", lora)}

    rounds = [{name: wall_time(work, 3, 1).p50 for name, work in works.items()} for _ in range(5)]
    times = {name: Time.of([medians[name] for medians in rounds]) for name in works}
    rows = []
    for name, work in works.items():
        kernels.calls.clear()
        work()
        base = "No LoRA, on cuda/mma" if "cuda/mma" in name else "INT8" if "stock" in name else "No LoRA"
        ratio = f"{times[name].p50 / times[base].p50:.3f} of {base}"
        rows.append([name, *(f"{ms:.2f}" for ms in times[name]), ratio, dict(kernels.calls)])
    print(f"{flux.TITLE}: one pass\n")
    print_table(["Model", "p20 ms", "p50 ms", "p80 ms", "Ratio", "Kernel calls"], rows)

    began = time.perf_counter()
    _loaded(flux.with_stock_lora(models["No LoRA"], loras[lora], 0.8))().cpu()
    print(f"From adding a LoRA to the end of the first pass: {time.perf_counter() - began:.2f} s\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--t5", metavar="FILE", help="measure only the error, on model.safetensors of T5-base")
    parser.add_argument("--no-errors", action="store_true", help="measure only the times")
    arguments = parser.parse_args()
    path = arguments.t5
    comfyui.start()
    print(machine(), end="\n\n")
    with torch.inference_mode():
        if path:
            t5_errors(path)
        else:
            source = flux.Flux()
            loras = {title: source.lora(SHARE, rank, kind=kind) for title, (kind, rank) in KINDS.items()}
            smaller = source.with_budget(0.85)
            flux_times(source, smaller, loras)
            if not arguments.no_errors:
                flux_errors(source, smaller, loras)


if __name__ == "__main__":
    main()
