"""Decide at each call whether a block runs fused, or as ComfyUI wrote it."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ....kernels import dispatch
from ....kernels.log import warn_once
from ....ops.errors import W6A8Error
from ...layers.linear import W6A8Linear
from ...patch_switches import SWITCH
from . import trial
from .families import FUSED, Fused
from .parts import Parts, is_stock
from .pieces import NotFusableError, UnfitPartError

# Entries of `patches` and `patches_replace` that a model applies between its blocks. Any other may act inside one.
_BETWEEN_BLOCKS = {
    "dit", "double_block", "post_input", "noise_refiner", "emb_patch", "input_block_patch",
    "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch", "forward_timestep_embed_patch",
}  # fmt: skip
_MOST_FAILURES = 200  # of one kind of trial. A step has some 50 blocks, so this outlasts a few steps


class Ledger:
    """What the blocks of one model have done."""

    def __init__(self) -> None:
        self.fused = 0  # calls
        self.unfused: Counter[str] = Counter()  # calls, by the reason
        self.objections: dict[Hashable, str] = {}  # of the trial, for each kind of block and of call
        self._failures: Counter[Hashable] = Counter()

    @property
    def calls(self) -> int:
        return self.fused + self.unfused.total()

    def note_unfused(self, stock: type, reason: str) -> None:
        self.unfused[reason] += 1
        warn_once(f"blocks of the kind {stock.__name__} run unfused, which is slower, because {reason}.")

    def tried(self, kind: Hashable, run_trial: Callable[[], str]) -> str:
        """The trial's objection. After a failure that may pass, the next call tries again."""
        try:
            objection = run_trial()
        except trial.UndecidedError as error:
            self._failures[kind] += 1
            if self._failures[kind] < _MOST_FAILURES:
                return str(error)
            objection = str(error)
        self.objections[kind] = objection
        return objection


class _Block(NamedTuple):
    parts: Parts
    ledger: Ledger


def _kind_of(value: Any) -> object:
    if type(value) is Tensor:
        shape = value.shape
        return value.dtype, len(shape), len(shape) > 1 and shape[0] > 1, len(shape) > 2 and shape[1] > 1
    return value if value is None or type(value) is bool else type(value)


@cache
def _fused_class(stock: Any, row: Fused) -> type:
    module, _, name = row.function.partition(".")
    function: Callable[..., Any] = getattr(importlib.import_module(f".{module}", __package__), name)
    known = set(inspect.signature(function).parameters)
    positions = list(inspect.signature(stock.forward).parameters)[1:]
    takes_streams = {*row.streams, "transformer_options"} <= set(positions)
    home = vars(sys.modules[stock.__module__])

    def obstacle(parts: Parts, named: dict[str, Any]) -> str:
        if part := parts.changed():
            return f"another node has hooked or replaced {part}"
        if not is_stock(stock.forward) or not all(is_stock(home[name]) for name in row.skipped if name in home):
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
        comfy.ops.run_every_op()
        parts, ledger = self.w6a8_block
        named: dict[str, Any] = {"transformer_options": {}} | dict(zip(positions, args, strict=False)) | kwargs
        reason = obstacle(parts, named)
        if not reason:
            taken = named if named.keys() <= known else {key: named[key] for key in named.keys() & known}
            # A newer block may read any option. So a new option, or a flag that flips, is a new kind of call.
            options = [(key, value is True, value is False) for key, value in named["transformer_options"].items()]
            kind = (parts.structure, dispatch.forced(), *named, *map(_kind_of, named.values()), *options)
            if (objection := ledger.objections.get(kind)) is None:
                own = {key: getattr(self, part) for key, part in row.overrides if named.get(key) is not None}
                objection = ledger.tried(
                    kind, partial(trial.objection, self, stock.forward, function, named | own, taken | own, row.streams)
                )
            reason = objection
        if not reason:
            try:
                result = function(self, **taken)
                ledger.fused += 1
                return result
            except NotFusableError as error:
                reason = str(error)
            except UnfitPartError as error:
                problem = f"another node changed a block of the kind {stock.__name__} while it was in use, and {error}"
                raise W6A8Error(problem, f"Bypass that node, or set {SWITCH} to fused_blocks") from error
        ledger.note_unfused(stock, reason)
        return stock.forward(self, *args, **kwargs)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A node may set a block's `forward`. Only a call shows whether that still leads to the one above."""
        if torch.compiler.is_compiling() or "forward" not in vars(self) or comfy.model_management.in_training:
            return stock.__call__(self, *args, **kwargs)
        ledger = self.w6a8_block.ledger
        before = ledger.calls
        result = stock.__call__(self, *args, **kwargs)
        if ledger.calls == before:
            ledger.note_unfused(stock, "another node runs its own code in their place")
        return result

    members = {"forward": forward, "__call__": call, "w6a8_stock": stock, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def fuse_blocks(model: Any) -> None:
    """In a diffusion model that nobody else holds. If it has a packed layer, its dense blocks are fused too."""
    if not hasattr(model, "diffusion_model"):
        return
    model.w6a8_ledger, shares = Ledger(), []
    is_packed = any(isinstance(module, W6A8Linear) for module in model.diffusion_model.modules())
    for block in model.diffusion_model.modules():
        stock = vars(type(block)).get("w6a8_stock", type(block))
        if row := FUSED.get(f"{stock.__module__}.{stock.__name__}"):
            block.__class__ = _fused_class(stock, row) if is_packed else stock
            block.w6a8_block = _Block(Parts(block), model.w6a8_ledger) if is_packed else None
            shares.append(row.memory_share if is_packed else 1.0)
    if shares and max(shares) < 1:
        model.memory_usage_factor = model.model_config.memory_usage_factor * max(shares)
