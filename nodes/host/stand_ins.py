"""Let ComfyUI build a model from a file's shapes alone, before any weight is read."""

from __future__ import annotations

from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ...ops.sources.base import Source

META = torch.device("meta")

State = dict[str, Tensor]


class Operations(comfy.ops.manual_cast):
    """Under dynamic VRAM, ComfyUI's own layers have no weight until they are loaded, and then take any shape."""

    class Linear(nn.Linear):
        def reset_parameters(self) -> None:
            pass

    class Embedding(nn.Embedding):
        def reset_parameters(self) -> None:
            pass

        def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
            given = state.get(f"{prefix}weight")
            if given is not None and 0.9 < len(given) / self.num_embeddings < 1.1:  # finetunes add a few tokens
                self.weight = nn.Parameter(self.weight.new_empty(len(given), self.embedding_dim))
            super()._load_from_state_dict(state, prefix, *rest)


def state_of(source: Source) -> State:
    """Its state dict as if nothing were quantized. All tensors are views of one zero, so they take no memory."""
    zero, state = torch.zeros((), dtype=torch.bfloat16), {}
    for name, entry in source.tensors.items():
        layer, _, part = name.rpartition(".")
        stored = source.stored.get(layer)
        if not stored or part == "bias":
            state[name] = zero.expand(entry.spec.shape)
        elif part == "weight":
            state[name] = zero.expand(stored.shape)
    return state


def on_meta(state: State) -> State:
    """For code that copies or joins tensors, which would otherwise take their full memory."""
    return {name: torch.empty(tensor.shape, dtype=tensor.dtype, device=META) for name, tensor in state.items()}


def zeros_like(state: State) -> State:
    """The way back, for code that reads a value."""
    zero = torch.zeros((), dtype=torch.bfloat16)
    return {name: zero.expand(tensor.shape) for name, tensor in state.items()}
