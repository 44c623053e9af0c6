"""Give a model's blocks a class that runs each call hand-written, traced, or as it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import torch

from ....kernels.log import warn_once
from ...layers.linear import W6A8Linear
from ...patch_switches import is_on
from ..tracing.replay.inputs import Members
from ..tracing.replay.replayer import Replayer
from ..tracing.tracer import Outcome, Tracer, outside_the_trace
from ..tracing.worth import Work
from .code_watch import methods_of
from .families import FUSED
from .finding import blocks_of
from .guard import Guard, patches_inside
from .ledger import Ledger
from .parts import Parts, overrides, stock_class
from .pieces import NotFusableError

_OPTIONS = "transformer_options"


class _Block(NamedTuple):
    parts: Parts
    guard: Guard | None  # of its hand-written form
    tracer: Tracer | None
    replayer: Replayer | None
    members: Members
    work: Work
    ledger: Ledger


def _is_left_alone() -> bool:
    return torch.compiler.is_compiling() or comfy.model_management.in_training


@cache
def _place_of_options(code: Callable[..., Any]) -> int | None:
    names = list(inspect.signature(code).parameters)[1:]
    return names.index(_OPTIONS) if _OPTIONS in names else None


def _options(code: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    place = _place_of_options(code)
    options = args[place] if place is not None and place < len(args) else kwargs.get(_OPTIONS)
    return options if isinstance(options, dict) else None


def _trace(block: Any, call: partial[Any], reason: str) -> Outcome | None:
    """None, with nothing run, where that would not pay."""
    parts, _, tracer, replayer, members, work, _ = block.w6a8_block
    streams = work.streams((*call.args[1:], *call.keywords.values()))
    if not (work.is_worth_tracing(streams, replayer is not None) and tracer.can_follow(streams)):
        return None

    options, changed = _options(call.func, call.args[1:], call.keywords), parts.changed()
    patches = patches_inside(options or {})
    kind = (parts.structure, call.func, changed, reason, *patches)
    traced = partial(tracer.run, kind=kind, layers=parts.free_layers(changed))
    if replayer is None or changed or patches or overrides(block, "forward"):
        return traced(call) if work.is_worth_tracing(streams) else None
    if options is None and not work.is_worth_tracing(streams):  # few such blocks can be recorded
        return None

    outcome = replayer.run(call, kind, members, {} if options is None else options, traced)
    if outcome.not_replayed and not work.is_worth_tracing(streams):
        name = stock_class(block).__name__
        warn_once(f"blocks of the kind {name} keep the GPU waiting for Python, because {outcome.not_replayed}.")
    return outcome


def _traced(block: Any, code: Callable[..., Any], reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`reason` is why its hand-written form does not run, if it has one."""
    tracer, ledger = block.w6a8_block.tracer, block.w6a8_block.ledger
    stock, call = stock_class(block), partial(code, block, *args, **kwargs)
    if tracer is not None and tracer.is_tracing():  # a node's `forward` has led here
        return call()

    written = ledger.written
    if tracer is None or (outcome := _trace(block, call, reason)) is None:
        outcome = Outcome(call(), set())
        ledger.untraced += tracer is not None and not reason

    if outcome.failure:
        ledger.note_unfused(stock, outcome.failure)
    elif ledger.written == written and outcome.fused:
        ledger.note_traced(stock, reason, outcome)
    elif ledger.written == written and reason:
        ledger.note_unfused(stock, reason)
    return outcome.result


@cache
def _fused_class(stock: Any) -> type:
    def method(name: str) -> Callable[..., Any]:
        @wraps(getattr(stock, name))
        def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _is_left_alone():
                return getattr(stock, name)(self, *args, **kwargs)
            parts, guard, *_, ledger = self.w6a8_block
            reason = ""
            if guard is not None and name == "forward":
                comfy.ops.run_every_op()
                try:
                    result = outside_the_trace(guard.run, self, parts, args, kwargs)
                except NotFusableError as error:
                    reason = str(error)
                else:
                    ledger.written += 1
                    return result
            return _traced(self, getattr(stock, name), reason, args, kwargs)

        return fused

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A node may set a block's `forward`, which may or may not lead to the class's."""
        if "forward" not in vars(self) or _is_left_alone() or not overrides(self, "forward"):
            return stock.__call__(self, *args, **kwargs)
        reason = "another node runs its own code in their place" if self.w6a8_block.guard else ""
        return _traced(self, stock.__call__, reason, args, kwargs)

    # Some models, such as Wan Animate 2, call a block by another method.
    members: dict[str, Any] = {name: method(name) for name in methods_of(stock) if name.startswith("forward")}
    members |= {"__call__": call, "w6a8_stock": stock, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def _path_of(stock: type) -> str:
    return f"{stock.__module__}.{stock.__name__}"


def fuse_blocks(model: Any) -> None:
    """In a model that nobody else holds. If it has a packed layer, dense blocks get their hand-written form too."""
    model.w6a8_ledger = ledger = Ledger()
    tracer = Tracer() if is_on("traced_blocks") else None
    replayer = Replayer() if tracer and is_on("replayed_blocks") else None
    found = set(blocks_of(model)) if tracer else set()
    is_packed = any(isinstance(module, W6A8Linear) for module in model.modules())
    has_written = is_packed and hasattr(model, "diffusion_model") and is_on("written_blocks")

    guards: dict[type, Guard] = {}
    for block in model.modules():
        stock = stock_class(block)
        if has_written and stock not in guards and (row := FUSED.get(_path_of(stock))):
            guards[stock] = Guard(stock, row)
        if stock in guards or block in found:
            block.__class__ = _fused_class(stock)
            block.w6a8_block = _Block(
                Parts(block), guards.get(stock), tracer, replayer, Members(block), Work(block), ledger
            )
        elif stock is not type(block):
            block.__class__, block.w6a8_block = stock, None

    share = max((FUSED[_path_of(stock)].memory_share for stock in guards), default=1.0)
    if share < 1:
        model.memory_usage_factor = model.model_config.memory_usage_factor * share
