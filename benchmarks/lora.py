"""Error and time of LoRAs on 6-bit models, as branches and through the stock loader. The LoRAs are random."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comfy_w6a8 import kernels

from . import comfyui, flux, random_models
from .models import converted
from .timing import Time, machine, print_table, relative_error, wall_time

SHARES = (0.01, 0.05)
PROMPTS = (
    "a red fox in deep snow at dawn, long lens, soft light",
    "an old lighthouse keeper repairs a brass lamp while a storm gathers over the sea",
    "rain on a tin roof, distant thunder, and a slow double bass",
    "a crowded night market with paper lanterns, steam rising from the food stalls",
)


def _errors(
    title: str, exact: Any, ours: Any, lora_of: Callable[[float], dict[str, Tensor]], run: Callable[[Any], Tensor]
) -> None:
    import comfy.sd

    from comfy_w6a8.nodes.lora.load import load_lora

    def add(loader: Callable[..., Any], subject: Any, lora: dict[str, Tensor]) -> Any:
        is_clip = hasattr(subject, "patcher")
        return loader(*((None, subject) if is_clip else (subject, None)), lora, 1.0, 1.0)[is_clip]

    plain = run(exact)
    without = relative_error(run(ours), plain)
    rows = [["none", "", f"{without:.4f}", "1.00", "", ""]]
    for share in SHARES:
        lora = lora_of(share)
        expected = run(add(comfy.sd.load_lora_for_models, exact, lora))
        rows.append([f"{share:.0%}", f"{relative_error(plain, expected):.4f}"])
        for loader in (load_lora, comfy.sd.load_lora_for_models):
            error = relative_error(run(add(loader, ours, lora)), expected)
            rows[-1] += [f"{error:.4f}", f"{error / without:.2f}"]
    print(f"{title}: output error against float32 with the same rank-32 LoRA\n")
    print_table(["LoRA size", "Its effect", "Branch", "Over no LoRA", "Stock loader", "Over no LoRA"], rows)


def _loaded(model: Any) -> Callable[[], Tensor]:
    import comfy.model_management

    comfy.model_management.load_models_gpu([model])
    return partial(model.model.apply_model, **random_models.flux_inputs(model, flux.SIDE, flux.TOKENS))


def flux_errors(source: flux.Flux) -> None:
    def prediction(model: Any) -> Tensor:
        work: Any = _loaded(model)
        return (work.keywords["x"] - work()).cpu()  # without the input, which every model passes on alike

    _errors(flux.TITLE, source.dense(torch.float32), source.pack(), source.lora, prediction)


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
        flux.adopted(load([converted(state)], model_options=compat.text_encoder_options())),
        partial(random_models.random_lora, layers, 32),
        lambda clip: torch.cat([clip.encode_from_tokens(clip.tokenize(text)) for text in PROMPTS], dim=1),
    )


def flux_times(source: flux.Flux) -> None:
    loras = [source.lora(seed=seed) for seed in range(4)]
    works = {}
    for count in (0, 1, 4):
        model = source.pack()  # its own, so that all three are loaded at once and can take turns
        for lora in loras[:count]:
            model = flux.with_branches(model, lora)
        works[count] = (_loaded(model), model)
    rounds = [{count: wall_time(work, 6, 1).p50 for count, (work, _) in works.items()} for _ in range(7)]
    times = {count: Time.of([medians[count] for medians in rounds]) for count in works}
    rows = []
    for count, (work, _) in works.items():
        kernels.calls.clear()
        work()
        ratio = f"{times[count].p50 / times[0].p50:.3f}"
        rows.append([count, *(f"{ms:.2f}" for ms in times[count]), ratio, dict(kernels.calls)])
    print(f"{flux.TITLE}: one pass\n")
    print_table(["Rank-32 LoRAs", "p20 ms", "p50 ms", "p80 ms", "Over no LoRA", "Kernel calls"], rows)

    rows = []
    for name, add in (("branch", flux.with_branches), ("stock loader", flux.with_stock_lora)):
        for strength in (1.0, 0.8):  # the second counts
            began = time.perf_counter()
            model = add(works[0][1], loras[0], strength)
            _loaded(model)().cpu()
        rows.append([name, f"{time.perf_counter() - began:.2f}"])
    print_table(["Another strength", "Seconds to the end of the first pass"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--t5", metavar="FILE", help="measure only the error, on model.safetensors of T5-base")
    path = parser.parse_args().t5
    comfyui.start()
    print(machine(), end="\n\n")
    with torch.inference_mode():
        if path:
            t5_errors(path)
        else:
            source = flux.Flux()
            flux_times(source)
            flux_errors(source)


if __name__ == "__main__":
    main()
