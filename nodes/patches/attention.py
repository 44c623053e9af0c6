"""Run a model's attention on the fastest installed kernel.

A wrapper of `apply_model` sets ComfyUI's attention override for one pass, and only if no other node has set one.
So the order of the nodes does not matter, and ControlNets and other models never see it.
"""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from comfy.ldm.modules import attention as comfy_attention
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor, nn

from ...kernels.log import warn_once
from ...ops.errors import W6A8Error
from ..host.compat import ATTENTION_SETTING
from ..layers.one_operation import one_operation
from ..patch_switches import why_off
from . import attention_ranking
from .attention_kernels import Call, Kernel, describe
from .sdpa_flags import quick_in_comfyui

COMFYUI, EXACT, FASTEST = CHOICES = ("ComfyUI's choice", "fastest exact", "fastest")
DEFAULT = EXACT
OVERRIDE = "optimized_attention_override"
OTHER_NODE = "another node has set the attention"

_WRAPPER = "w6a8_attention"
_COMPILE_WRAPPER = "torch.compile"  # the key of TorchCompileModel's
# What ComfyUI picks by itself. It runs another kernel only at the user's wish, or where it does not trust these.
_REPLACEABLE = ("pytorch", "xformers")
# A call with any other argument may mean something that only ComfyUI's own function knows.
_KNOWN_OPTIONS = (
    "mask", "attn_precision", "skip_reshape", "skip_output_reshape", "scale", "enable_gqa", "low_precision_attention",
    "transformer_options", "preferred_attention", "_inside_attn_wrapper",
)  # fmt: skip


class Use(NamedTuple):
    call: Call
    needs_exact: bool  # the model forbids low precision here
    kernel: str


_with_settings: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()  # of each model


def _names_its_kernels(model: nn.Module) -> bool:
    """In newer versions of ComfyUI a file or a LoRA may, block by block. Any override would displace that."""
    if model not in _with_settings:
        _with_settings[model] = [module for module in model.modules() if ATTENTION_SETTING in module._modules]
    return any(getattr(module._modules[ATTENTION_SETTING], "function", None) for module in _with_settings[model])


def _started_with() -> str:
    return getattr(comfy_attention.optimized_attention, "__name__", "").removeprefix("attention_")


def replaces(choice: str, comfy_kernel: str) -> bool:
    """Whether a choice may run another kernel than this one of ComfyUI's."""
    return choice == FASTEST or (choice == EXACT and comfy_kernel in _REPLACEABLE)


class Chooser:
    """The wrapper. Clones of a patcher share it, so that Inspect sees what a sampler ran."""

    def __init__(self, choice: str) -> None:
        self.choice = choice
        self.uses: Counter[Use] = Counter()  # in the last pass
        self.stood_aside = ""  # why the last pass was left alone
        self._watched: dict[torch.Size, Counter[Use]] = {}  # by the latent's shape
        self._picked: dict[tuple[Call, bool], tuple[str, Kernel]] = {}

    @quick_in_comfyui()
    def __call__(
        self, executor: Any, x: Tensor, t: Tensor, c_concat: Any = None, c_crossattn: Any = None, control: Any = None,
        transformer_options: dict[str, Any] | None = None, **conditions: Any,
    ) -> Tensor:  # fmt: skip
        options = transformer_options or {}
        self.stood_aside = self._why_stand_aside(executor.class_obj, options)
        # ComfyUI's own choice is only watched, and one pass of each size tells all.
        if self.stood_aside or (self._only_watches() and x.shape in self._watched):
            self.uses = Counter() if self.stood_aside else self._watched[x.shape]
            return executor(x, t, c_concat, c_crossattn, control, options, **conditions)

        uses: Counter[Use] = Counter()
        token = _running.set((self, uses))
        try:
            out = executor(x, t, c_concat, c_crossattn, control, options | {OVERRIDE: _override}, **conditions)
        finally:
            _running.reset(token)
        self.uses = self._watched[x.shape] = uses
        return out

    def _why_stand_aside(self, model: nn.Module, options: dict[str, Any]) -> str:
        if OVERRIDE in options:
            return OTHER_NODE
        if _names_its_kernels(model):
            return "the model or a LoRA names its own attention kernels"
        if self._only_watches():  # which must cost no second compilation, and no VRAM
            if _COMPILE_WRAPPER in options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {}):
                return "the model is compiled with ComfyUI's own kernel"
            if getattr(comfy_attention.optimized_attention, "container_function", None):
                return f"ComfyUI was started with {_started_with()}"
        return ""

    def _only_watches(self) -> bool:
        return not replaces(self.choice, _started_with())

    def pick(self, call: Call, needs_exact: bool) -> tuple[str, Kernel | None]:
        """None stands for ComfyUI's own function."""
        if self._only_watches() or not replaces(self.choice, call.comfy_kernel):
            return call.comfy_kernel, None
        key = (call, needs_exact or self.choice == EXACT)
        if key not in self._picked:
            if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return call.comfy_kernel, None  # nothing can be timed inside a CUDA graph
            self._picked[key] = attention_ranking.fastest(*key)
        name, kernel = self._picked[key]
        return name, None if name == call.comfy_kernel else kernel

    def give_up(self, call: Call, name: str, error: Exception) -> None:
        attention_ranking.give_up(call, name, error)
        for key, (picked, _) in self._picked.items():
            if picked == name and key[0].shape_class() == call.shape_class():
                self._picked[key] = (call.comfy_kernel, getattr(comfy_attention, call.comfy_function))


_running: ContextVar[tuple[Chooser, Counter[Use]] | None] = ContextVar("w6a8_attention", default=None)


@one_operation
def _attend(own: Kernel, q: Tensor, k: Tensor, v: Tensor, heads: int, options: dict[str, Any]) -> Tensor:
    running = _running.get()
    if running is None:  # a compiled graph, or options that a node kept, outlived the pass
        return own(q, k, v, heads, **options)
    chooser, uses = running
    call = describe(own.__name__, q, k, heads, options["mask"], options["skip_reshape"])
    needs_exact = options.get("low_precision_attention") is False

    name, kernel = chooser.pick(call, needs_exact)
    if kernel is not None:
        try:
            out = kernel(q, k, v, heads, **options)
        except Exception as error:
            chooser.give_up(call, name, error)
        else:
            uses[Use(call, needs_exact, name)] += 1
            return out
    uses[Use(call, needs_exact, call.comfy_kernel)] += 1
    return own(q, k, v, heads, **options)


@torch.library.custom_op("comfy_w6a8::attention", mutates_args=())
def _attend_op(
    own: str, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, heads_first: bool,
    scale: float | None, grouped: bool, low_precision: bool,
) -> Tensor:  # fmt: skip
    """Opaque to torch.compile, so that kernels are timed and chosen when the graph runs."""
    options = {"mask": mask, "skip_reshape": heads_first, "low_precision_attention": low_precision}
    extras = {"enable_gqa": grouped} | ({} if scale is None else {"scale": scale})
    return _attend(getattr(comfy_attention, own), q, k, v, heads, options | extras).contiguous()


@_attend_op.register_fake
def _(own: str, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any, heads_first: bool, *rest: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1] * q.shape[3]) if heads_first else q.shape)


def _override(
    own: Kernel, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None, attn_precision: Any = None,
    skip_reshape: bool = False, skip_output_reshape: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    options.update(
        mask=mask, attn_precision=attn_precision, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape
    )
    usual = q.dim() == k.dim() == (4 if skip_reshape else 3) and k.shape == v.shape and q.shape[0] == k.shape[0]
    upcast = q.dtype != torch.float32 and comfy_attention.get_attn_precision(attn_precision, q.dtype) == torch.float32
    known = own.__module__ == comfy_attention.__name__ and all(name in _KNOWN_OPTIONS for name in options)
    if not (known and usual) or upcast or q.requires_grad or 0 in (q.numel(), k.numel()):
        return own(q, k, v, heads, **options)
    if not torch.compiler.is_compiling():
        return _attend(own, q, k, v, heads, options)

    flags = options.get("scale"), options.get("enable_gqa", False), options.get("low_precision_attention", True)
    out = _attend_op(own.__name__, q, k, v, heads, mask, skip_reshape, *flags)
    return out.unflatten(-1, (heads, -1)).transpose(1, 2) if skip_output_reshape else out


def chooser_of(patcher: Any) -> Chooser | None:
    return next(iter(patcher.get_wrappers(WrappersMP.APPLY_MODEL, _WRAPPER)), None)


def attention_input() -> Any:
    return io.Combo.Input(
        "attention", list(CHOICES), default=DEFAULT, optional=True,
        tooltip="fastest exact times the attention kernels that you have, once, and uses the best. fastest also "
        "allows INT8 and SageAttention, which change the picture slightly. Another node's attention setting "
        "wins, and so does a flag such as --use-sage-attention, unless this is fastest.",
    )  # fmt: skip


def choose_attention(patcher: Any, choice: str = DEFAULT) -> None:
    """Changes `patcher`, a MODEL that nobody else holds. The default leaves an earlier node's choice in force."""
    if choice not in CHOICES:
        raise W6A8Error(f"there is no attention choice {choice!r}", f"Use one of: {', '.join(CHOICES)}")
    if reason := why_off("attention"):
        if choice == FASTEST:
            warn_once(f"attention stays ComfyUI's choice. The patch attention is off, because {reason}.")
        return
    if choice == DEFAULT and (earlier := chooser_of(patcher)):
        choice = earlier.choice
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, _WRAPPER)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _WRAPPER, Chooser(choice))
