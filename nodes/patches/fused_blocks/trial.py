"""Run a fused block beside ComfyUI's own, on copies of a real call, and say whether they agree."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ....kernels import dispatch
from ....kernels.devices import is_out_of_memory
from ....kernels.log import cause
from ...host import compat
from ...layers.base import PackedLayer
from .pieces import NotFusableError, UnfitPartError

# The two round different activations to INT8, which moves a block's update by a few percent at most.
_TOLERANCE = 0.08
_SAMPLED_ROWS = 1024


class UndecidedError(Exception):
    """The message is the reason."""


def _sample(stream: Tensor) -> Tensor:
    """Some tokens, so that the trial holds no second result."""
    return stream[..., :: max(stream.shape[-2] // _SAMPLED_ROWS, 1) | 1, :].clone()


@contextlib.contextmanager
def _uncounted(block: nn.Module) -> Iterator[None]:
    """Inspect tells the calls of the user's passes."""
    tallies = [dispatch.calls, *(layer.calls for layer in block.modules() if isinstance(layer, PackedLayer))]
    counts = list(map(dict, tallies))
    try:
        yield
    finally:
        for tally, before in zip(tallies, counts, strict=True):
            tally.clear()
            tally.update(before)


def _result(
    block: nn.Module, forward: Callable[..., Any], arguments: dict[str, Any], streams: Sequence[str]
) -> list[Tensor]:
    copies = {name: tree_map_only(Tensor, Tensor.clone, arguments[name]) for name in streams}  # blocks write in place
    # Another node's attention may count its calls, or record them.
    options = {
        key: value for key, value in arguments["transformer_options"].items() if key != "optimized_attention_override"
    }
    with compat.repeatable_casts(block.modules()), _uncounted(block):
        results = forward(block, **arguments | copies | {"transformer_options": options})
    return [_sample(stream) for stream in tree_leaves(results)]


def _difference(before: Tensor, expected: Tensor, got: Tensor) -> str:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return "its result has another shape or dtype than ComfyUI's"
    rounding, finite = torch.finfo(expected.dtype).eps, expected.isfinite()
    before, expected, got = (tensor[finite].float() for tensor in (before, expected, got))
    update, missed = float((expected - before).norm()), float((got - expected).norm())
    if missed <= _TOLERANCE * update + rounding * float(expected.norm()):
        return ""
    return f"its result differs from ComfyUI's by {missed / max(update, 1e-30):.0%} of the block's update"


def _compared(
    block: nn.Module,
    host: Callable[..., Any],
    fused: Callable[..., Any],
    arguments: dict[str, Any],
    known: dict[str, Any],
    streams: Sequence[str],
) -> str:
    before = [_sample(stream) for stream in tree_leaves([arguments[name] for name in streams])]
    try:
        got = _result(block, fused, known, streams)
    except (NotFusableError, UnfitPartError) as error:
        return str(error)
    except Exception as error:  # a newer ComfyUI may have moved anything
        if is_out_of_memory(error) or isinstance(error, comfy.model_management.InterruptProcessingException):
            raise
        if isinstance(error, RuntimeError):
            raise UndecidedError(f"their fused form failed ({cause(error)})") from error
        return f"it does not fit this ComfyUI ({type(error).__name__}: {cause(error)})"
    expected = _result(block, host, arguments, streams)
    if not len(before) == len(expected) == len(got):
        return "ComfyUI's block has other results"
    return next(filter(None, map(_difference, before, expected, got)), "")


@compat.outliving_the_block()  # it holds the first use of each kernel, and no later block allocates as it does
def objection(
    block: nn.Module,
    host: Callable[..., Any],
    fused: Callable[..., Any],
    arguments: dict[str, Any],
    known: dict[str, Any],
    streams: Sequence[str],
) -> str:
    """Empty if they agree. `known` are the arguments that the fused form takes.

    A failure that may pass, such as a library's lack of memory, is raised as `UndecidedError`.
    """
    found = _compared(block, host, fused, arguments, known, streams)
    # Recorded blocks have memory of their own, beside which torch would keep a whole block's for the rest of the run.
    comfy.model_management.soft_empty_cache()
    return found
