"""What the INT8 token embedding and head add to the error of trained models whose blocks are W6A8."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from comfy_w6a8.kernels import codec
from comfy_w6a8.ops.formats import INT8, Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.quantize.quantizer import rotation_for
from comfy_w6a8.ops.sources import Source
from testbed.metrics import relative_error

from .quality import Rounded, divergence, packed_weights, rounded_forward
from .timing import machine, print_table
from .trained_models import texts

MODELS = {
    "t5-base": "google-t5/t5-base",
    "flan-t5-base": "google/flan-t5-base",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def _int8(table: Tensor) -> Tensor:
    chosen = INT8(0, rotation_for(table.shape[1]) or 0)
    stored = chosen.encode(table, Task("table", "fast", table.device)).tensors
    return codec.rotate(stored["weight"] * stored["weight_scale"], chosen.rotation)


def _figures(network: Any, head: Any, sets: list[list[Tensor]], expected: list[Tensor], original: Any) -> list[float]:
    outputs = [_states(network, inputs) for inputs in sets]
    errors = list(map(relative_error, outputs, expected))
    return errors + ([divergence(head, original, outputs[0], expected[0])] if head else [])


def _states(network: Any, inputs: list[Tensor]) -> Tensor:
    return torch.cat([network(batch).last_hidden_state.flatten(0, 1) for batch in inputs])


@torch.inference_mode()
def measure(repository: str) -> list[str]:
    causal = "t5" not in repository
    kind: Any = transformers.AutoModel if causal else transformers.T5EncoderModel
    network, (_, held_out, prompts, _) = kind.from_pretrained(repository, use_kernels=False).float(), texts(repository)
    sets, table = [held_out, prompts], network.get_input_embeddings().weight
    expected = [_states(network, inputs) for inputs in sets]
    head = partial(nn.functional.linear, weight=table.clone()) if causal else None  # SmolLM2's is its embedding

    layers = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    source = Source("model", {f"{name}.weight": Entry.of(layer.weight) for name, layer in layers.items()})
    for name, rounded in packed_weights(Options(), source).items():
        vars(layers[name])["forward"] = partial(rounded_forward, rounded, layers[name].bias)
    before = _figures(network, head, sets, expected, head)

    table.copy_(_int8(table))
    after = _figures(network, head and partial(rounded_forward, Rounded(table, 0, True), None), sets, expected, head)
    return [f"{old:.4f} to {new:.4f} ({new / old - 1:+.1%})" for old, new in zip(before, after, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    names = parser.parse_args().models
    print(f"{machine()}; relative L2 error of the final hidden state, with a dense and then an INT8 embedding\n")
    print_table(["Model", "Held out", "Prompts", "KL"], [[name, *measure(MODELS[name])] for name in names])


if __name__ == "__main__":
    main()
