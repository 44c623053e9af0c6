"""Decide at each call whether a block runs fused, or as ComfyUI wrote it."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ....kernels import dispatch
from ....kernels.log import warn_once
from ...host import compat
from ...layers.linear import W6A8Linear
from . import trial
from .families import FUSED, Fused
from .pieces import NotFusableError

# Entries of `patches` and `patches_replace` that a model applies between its blocks. Any other may act inside one.
_BETWEEN_BLOCKS = {
    "dit", "double_block", "post_input", "noise_refiner", "emb_patch", "input_block_patch",
    "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch", "forward_timestep_embed_patch",
}  # fmt: skip
_PACK = __name__.rpartition(".nodes.")[0]


class Ledger:
    """What the blocks of one model have done."""

    def __init__(self) -> None:
        self.fused = 0  # calls
        self.unfused: Counter[str] = Counter()  # calls, by the reason
        self.objections: dict[Hashable, str] = {}  # of the trial, for each kind of block and of call


def _is_stock(function: Any) -> bool:
    """By where its code was written: a wrapper may borrow the name of what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("comfy.", "torch.", f"{_PACK}."))


def _kind_of(value: Any) -> object:
    if type(value) is Tensor:
        shape = value.shape
        return value.dtype, len(shape), len(shape) > 1 and shape[0] > 1, len(shape) > 2 and shape[1] > 1
    return value if value is None or type(value) is bool else type(value)


def _only_settings_differ(children: dict[str, Any], before: dict[str, Any]) -> bool:
    """A LoRA may replace the attention setting. The fused form passes on whichever is there."""
    return children | {compat.ATTENTION_SETTING: None} == before | {compat.ATTENTION_SETTING: None}


class _Block:
    """What a block was made of when the pack took it over."""

    def __init__(self, block: nn.Module, ledger: Ledger) -> None:
        self.ledger = ledger
        members = [(name, m) for name, m in block.named_modules() if not name.endswith(compat.ATTENTION_SETTING)]
        self.members = [(name, m, type(m), type(m).forward, dict(m._modules)) for name, m in members[1:]]
        self.children = dict(block._modules)
        self.foreign = next((name for name, module in members[1:] if not _is_stock(type(module).forward)), "")
        flags = tuple(item for item in vars(block).items() if type(item[1]) is bool)
        self.structure = hash((type(block), flags, *((name, kind.__name__) for name, _, kind, *_ in self.members)))

    def changed_part(self, block: nn.Module) -> str:
        """The name of a part that another node has hooked, patched or replaced."""
        if self.foreign or not (
            block._modules == self.children or _only_settings_differ(block._modules, self.children)
        ):
            return self.foreign or "a part"
        for name, module, kind, forward, children in self.members:
            state = module.__dict__
            if type(module) is not kind or kind.forward is not forward:
                return name
            if state["_modules"] != children and not _only_settings_differ(state["_modules"], children):
                return name
            if (state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state) and compat.is_watched(
                module
            ):
                return name
        return "every module" if compat.has_global_hooks() else ""


@cache
def _fused_class(stock: Any, row: Fused) -> type:
    module, _, name = row.function.partition(".")
    function: Callable[..., Any] = getattr(importlib.import_module(f".{module}", __package__), name)
    known = set(inspect.signature(function).parameters)
    positions = list(inspect.signature(stock.forward).parameters)[1:]
    takes_streams = {*row.streams, "transformer_options"} <= set(positions)
    home = vars(sys.modules[stock.__module__])

    def obstacle(block: nn.Module, record: _Block, named: dict[str, Any]) -> str:
        if part := record.changed_part(block):
            return f"another node has hooked or replaced {part}"
        if not _is_stock(stock.forward) or not all(_is_stock(home[name]) for name in row.skipped if name in home):
            return "another pack has replaced ComfyUI's code for them"
        if not takes_streams:
            return "they take other arguments in this ComfyUI"
        options = named["transformer_options"]
        for group in ("patches", "patches_replace"):
            for key, patches in options.get(group, {}).items():
                if patches and key not in _BETWEEN_BLOCKS:
                    return f"another node has set the patch {key}"
        for key in named.keys() - known:
            if named[key] is not None:
                return f"they are given {key}, which the pack does not know"
        return ""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or comfy.model_management.in_training or len(args) > len(positions):
            return stock.forward(self, *args, **kwargs)
        record = self.w6a8_block
        named: dict[str, Any] = {"transformer_options": {}} | dict(zip(positions, args, strict=False)) | kwargs
        ledger, reason = record.ledger, obstacle(self, record, named)
        if not reason:
            taken = named if named.keys() <= known else {key: named[key] for key in named.keys() & known}
            # A newer block may read any option. So a new option, or a flag that flips, is a new kind of call.
            options = [(key, value is True, value is False) for key, value in named["transformer_options"].items()]
            kind = (record.structure, dispatch.forced(), *named, *map(_kind_of, named.values()), *options)
            if (objection := ledger.objections.get(kind)) is None:
                objection = trial.objection(self, stock.forward, function, named, taken, row.streams)
                ledger.objections[kind] = objection
            reason = objection
        if not reason:
            try:
                result = function(self, **taken)
                ledger.fused += 1
                return result
            except NotFusableError as error:
                reason = str(error)
        ledger.unfused[reason] += 1
        warn_once(f"blocks of the kind {stock.__name__} run unfused, which is slower, because {reason}.")
        return stock.forward(self, *args, **kwargs)

    return type(stock.__name__, (stock,), {"forward": forward, "w6a8_stock": stock, "__module__": stock.__module__})


def fuse_blocks(model: Any) -> None:
    """Those that have a packed layer, in a diffusion model that nobody else holds."""
    if not hasattr(model, "diffusion_model"):
        return
    model.w6a8_ledger, shares = Ledger(), []
    for block in model.diffusion_model.modules():
        stock = vars(type(block)).get("w6a8_stock", type(block))
        if row := FUSED.get(f"{stock.__module__}.{stock.__name__}"):
            is_packed = any(isinstance(module, W6A8Linear) for module in block.modules())
            block.__class__ = _fused_class(stock, row) if is_packed else stock
            block.w6a8_block = _Block(block, model.w6a8_ledger) if is_packed else None
            shares.append(row.memory_share if is_packed else 1.0)
    if shares and max(shares) < 1:
        model.memory_usage_factor = model.model_config.memory_usage_factor * max(shares)
