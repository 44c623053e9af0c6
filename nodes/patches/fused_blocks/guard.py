"""Decide at each call whether a block may run in its hand-written form."""

from __future__ import annotations

import importlib
import inspect
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from ....kernels import dispatch
from ....ops.errors import W6A8Error
from ...patch_switches import SWITCH
from . import trial
from .families import Fused
from .parts import Parts
from .pieces import NotFusableError, UnfitPartError

# Entries of `patches` and `patches_replace` that a model applies between its blocks. Any other may act inside one.
_BETWEEN_BLOCKS = {
    "dit", "double_block", "post_input", "noise_refiner", "emb_patch", "input_block_patch",
    "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch", "forward_timestep_embed_patch",
}  # fmt: skip
_MOST_FAILURES = 200  # of one kind of trial. A step has some 50 blocks, so this outlasts a few steps


def patches_inside(options: Any) -> list[str]:
    """The keys of those in a call's `transformer_options` that may act inside a block."""
    groups = (options.get(group, {}) for group in ("patches", "patches_replace"))
    return [key for group in groups for key, patches in group.items() if patches and key not in _BETWEEN_BLOCKS]


def _kind_of(value: Any) -> object:
    if type(value) is Tensor:
        shape = value.shape
        return value.dtype, len(shape), len(shape) > 1 and shape[0] > 1, len(shape) > 2 and shape[1] > 1
    return value if value is None or type(value) is bool else type(value)


class Guard:
    """Of the blocks of one class in one model."""

    def __init__(self, stock: Any, row: Fused) -> None:
        module, _, name = row.function.partition(".")
        self._stock, self._row = stock, row
        self._function: Callable[..., Any] = getattr(importlib.import_module(f".{module}", __package__), name)
        self._known = set(inspect.signature(self._function).parameters)
        self._positions = list(inspect.signature(stock.forward).parameters)[1:]
        self._takes_streams = {*row.streams, "transformer_options"} <= set(self._positions)
        self._objections: dict[Hashable, str] = {}  # of the trial, for each kind of block and of call
        self._failures: Counter[Hashable] = Counter()

    def _obstacle(self, parts: Parts, named: dict[str, Any]) -> str:
        if part := parts.changed():
            return f"another node has hooked or changed {part}"
        for key in patches_inside(named["transformer_options"]):
            return f"another node has set the patch {key}"
        for key in named.keys() - self._known:
            if named[key] is not None:
                return f"they are given {key}"
        return ""

    def _tried(self, kind: Hashable, run_trial: Callable[[], str]) -> str:
        """The trial's objection. After a failure that may pass, the next call tries again."""
        try:
            objection = run_trial()
        except trial.UndecidedError as error:
            self._failures[kind] += 1
            if self._failures[kind] < _MOST_FAILURES:
                return str(error)
            objection = str(error)
        self._objections[kind] = objection
        return objection

    def run(self, block: Any, parts: Parts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `NotFusableError`, with no input changed, where the call needs ComfyUI's code."""
        named: dict[str, Any] = {"transformer_options": {}} | dict(zip(self._positions, args, strict=False)) | kwargs
        if not self._takes_streams or len(args) > len(self._positions):
            raise NotFusableError("they take other arguments in this ComfyUI")
        if obstacle := self._obstacle(parts, named):
            raise NotFusableError(obstacle)

        taken = named if named.keys() <= self._known else {key: named[key] for key in named.keys() & self._known}
        # A newer block may read any option. So a new option, or a flag that flips, is a new kind of call.
        options = [(key, value is True, value is False) for key, value in named["transformer_options"].items()]
        kind = (parts.structure, dispatch.forced(), *named, *map(_kind_of, named.values()), *options)
        if (objection := self._objections.get(kind)) is None:
            own = {key: getattr(block, part) for key, part in self._row.overrides if named.get(key) is not None}
            forwards = self._stock.forward, self._function
            objection = self._tried(
                kind, partial(trial.objection, block, *forwards, named | own, taken | own, self._row.streams)
            )
        if objection:
            raise NotFusableError(objection)

        try:
            return self._function(block, **taken)
        except UnfitPartError as error:
            name = self._stock.__name__
            problem = f"another node changed a block of the kind {name} while it was in use, and {error}"
            raise W6A8Error(problem, f"Bypass that node, or set {SWITCH} to written_blocks") from error
