"""Foreign names, as rules that turn them into ComfyUI's, and the parts that diffusers' models share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

Change = Callable[[Tensor], Tensor]


class Rule(NamedTuple):
    """Tensors whose names start with `old` get `new` instead. # is a block's number, and the longest `old` wins."""

    new: str
    old: tuple[str, ...]  # several are joined, row after row
    change: Change | None = None


class Naming(NamedTuple):
    name: str
    signature: str  # tensors that only such a model has together, with spaces between
    rules: Callable[[set[str]], list[Rule]]  # given the names of its tensors
    complete: bool = True  # a tensor that no rule names is an error, rather than keeping its name
    prefixed: bool = True  # it may come under the prefix of a checkpoint


def renames(table: Mapping[str, str], old: str = "", new: str = "") -> list[Rule]:
    """From old names, with spaces between those that are joined, to new names, each under a prefix."""
    return [Rule(new + to, tuple(old + name for name in names.split())) for names, to in table.items()]


def swap_halves(tensor: Tensor) -> Tensor:
    """diffusers puts the scale of a final modulation before its shift."""
    return tensor.roll(len(tensor) // 2, 0)


def mlp(old: str, new: str, first: str = "0", second: str = "2") -> dict[str, str]:
    return {f"{old}.linear_1": f"{new}.{first}", f"{old}.linear_2": f"{new}.{second}"}


def ff(old: str, new: str, first: str = "0", second: str = "2") -> dict[str, str]:
    return {f"{old}.net.0.proj": f"{new}.{first}", f"{old}.net.2": f"{new}.{second}"}


def count(names: set[str], prefix: str) -> int:
    return len({match[1] for name in names if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})


QKV = "attn.to_q attn.to_k attn.to_v"
ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
FINAL = [Rule("final_layer.adaLN_modulation.1", ("norm_out.linear",), swap_halves)]
