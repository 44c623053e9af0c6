"""The module that holds a 6-bit weight inside a ComfyUI model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import comfy.lora
import comfy.model_management
import comfy.ops
import comfy.utils
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ... import kernels
from ...kernels import Fusion
from ...kernels.log import warn_once
from ...kernels.unfused import activate
from ...ops.formats import MARKER, W6A8, Format, marker_tensor
from ...ops.tensor import layout
from ...ops.tensor.deferred import Deferred
from ..host import compat
from ..lora.branch import Branch, Patch, moved, obstacle
from ..patches.activations import defer_activations
from ..patches.casts import skip_needless_casts
from ..patches.qk_norm import quicken_head_norms
from .experts import W6A8Experts, is_six_bit_bank


class W6A8Linear(compat.MixedLinear):
    """ComfyUI's mixed-precision Linear with a shorter path to the kernels, and a branch for LoRAs.

    It ignores the patcher's `force_cast_weights`, which is what keeps stock text encoders off INT8.
    """

    comfy_force_forward = True  # or newer hosts would take the weight and pass the branch by

    # These belong to the clone that is loaded.
    _branch: Branch | None = None
    _factors: Any = None  # the Fusion of the branch and of hooked LoRAs, where the weight is
    _hook_patches: tuple[Patch, ...] = ()
    _unhooked: tuple[Tensor, ...] = ()  # in a tuple, or it would count as a parameter

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None, weight_only: bool = False) -> None:
        n, k = weight.shape
        super().__init__(k, n, bias=False)
        self.factory_kwargs = {"device": None, "dtype": weight.dtype}
        self.weight = nn.Parameter(layout.wrap(layout.unwrap(weight), weight.dtype), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        self._full_precision_mm = weight_only
        self.calls: Counter[str] = Counter()  # by the name of the kernel that ran
        compat.mark_six_bit(self)

    @property
    def format(self) -> Format:
        return six_bit_format(self)

    # Model merging and hooks look up every key of the state dict as an attribute.
    weight_s_rel = property(lambda self: layout.unwrap(self.weight).group_scales)
    weight_s_channel = property(lambda self: layout.unwrap(self.weight).row_scales)
    comfy_quant = property(lambda self: marker_tensor(self.format.marker()))

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> dict[str, Tensor]:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state[prefix + MARKER] = self.comfy_quant  # the label of ComfyUI 0.33 would say 4 bits
        if not prefix and self._factors is not None:  # only sizing asks a layer alone; files never get these
            state |= {"branch_down": self._factors.down, "branch_up": self._factors.up}
        return state

    @property
    def branch(self) -> Branch | None:
        """An object patch, which ComfyUI sets when it loads a clone and takes back for the next."""
        return self._branch

    @branch.setter
    def branch(self, branch: Branch | None) -> None:
        self._branch = branch
        self.place_branch()

    def place_branch(self) -> None:
        """Put the branch on the device of the weight."""
        weight, branch = self.weight, self._branch
        if self._hook_patches:
            patches = (*(branch.patches if branch else ()), *self._hook_patches)
            self._factors = Branch(patches, weight.shape, weight.dtype).stacked(weight.device)
        else:
            self._factors = branch and moved(branch.in_ram, weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> W6A8Linear:
        super()._apply(fn, recurse)
        if self._factors is not None and self._factors.down.device != self.weight.device:
            self.place_branch()
        return self

    def merged(self, weight: Tensor, patches: Sequence[Any], key: str, device: torch.device) -> QuantizedTensor:
        """`weight` with `patches` in it, 6-bit again, on `device`."""
        dense = kernels.dequantize(layout.unwrap(weight.to(device)))
        dense = comfy.lora.calculate_weight(patches, dense, key, original_weights={key: [(weight, None)]})
        return self._requantized(dense, key)

    @torch.compiler.disable
    def _requantized(self, dense: Tensor, key: str) -> QuantizedTensor:
        return self.set_weight(dense, seed=comfy.utils.string_to_seed(key), return_weight=True)

    def hook(self, patches: Sequence[Patch], key: str, device: torch.device) -> None:
        """Apply the patches of ComfyUI's hooks. Its own way writes in place, which tears a quantized weight."""
        weight = self.weight
        if any(obstacle(patch, weight.shape) for patch in patches):
            self.weight = nn.Parameter(self.merged(weight, patches, key, device).to(weight.device), requires_grad=False)
            self._unhooked = (weight.to("cpu"),)
        else:
            self._hook_patches = tuple(patches)
            self.place_branch()

    def unhook(self) -> None:
        if self._unhooked:
            self.weight = nn.Parameter(self._unhooked[0].to(self.weight.device), requires_grad=False)
            self._unhooked = ()
        if self._hook_patches:
            self._hook_patches = ()
            self.place_branch()

    def forward(self, x: Tensor, *args: Any, around: Fusion | None = None, **kwargs: Any) -> Tensor:
        """`around` is an activation before the layer and a residual after it."""
        comfy.ops.run_every_op()
        if type(x) is Deferred:
            x, around = (x.source, x.fusion) if around is None else (x.computed(), around)
        parameters, factors, device = self._parameters, self._factors, x.device
        weight, bias = parameters["weight"], parameters["bias"]
        if (
            weight.device != device
            or self.weight_function
            or self.bias_function
            or (bias is not None and bias.device != device)
            or (factors is not None and factors.down.device != device)
        ):
            return self._streamed(x, around)
        return self._run(x, weight, bias, factors, around)

    def _run(self, x: Tensor, weight: Tensor, bias: Tensor | None, factors: Any, around: Fusion | None) -> Tensor:
        if around is not None:
            factors = around if factors is None else around._replace(down=factors.down, up=factors.up)
        if self._full_precision_mm or x.requires_grad or not isinstance(weight, QuantizedTensor):
            return self._dense(x, weight, bias, factors or Fusion())
        return kernels.linear(x, layout.unwrap(weight), bias, factors, self.calls)

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None, fusion: Fusion) -> Tensor:
        if isinstance(weight, QuantizedTensor) and self._full_precision_mm:
            weight = kernels.dequantize(layout.unwrap(weight), x.dtype)
        if not (isinstance(weight, QuantizedTensor) or torch.compiler.is_compiling()):
            self.calls["dequantized"] += 1
        x = activate(x, fusion)
        # In training the weight stays packed here, so that autograd keeps no dense copy of it.
        out = nn.functional.linear(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))
        if fusion.down is not None and fusion.up is not None:
            out = out + nn.functional.linear(nn.functional.linear(x, fusion.down.to(x.dtype)), fusion.up.to(x.dtype))
        if fusion.residual is not None and fusion.residual_scale is not None:
            out = torch.addcmul(fusion.residual, out, fusion.residual_scale)
        return out

    def _streamed(self, x: Tensor, around: Fusion | None) -> Tensor:
        functions, merging = self.weight_function, comfy.model_management.lora_compute_dtype(x.device)
        cast = comfy.ops.cast_bias_weight(
            self, None, merging if functions else self.weight.dtype, x.device, x.dtype,
            offloadable=True, compute_dtype=merging, want_requant=True,
        )  # fmt: skip
        weight, bias, _ = cast
        try:
            if functions and not (self._full_precision_mm or x.requires_grad):
                if key := compat.patched_key(functions):
                    weight = self._requantized(weight, key)  # as it would be if it were resident
                elif not torch.compiler.is_compiling():
                    warn_once("another node wraps 6-bit weights, so they are dequantized at every step, which is slow.")
            factors = self._factors
            if factors is not None and factors.down.device != x.device:
                factors = moved(factors, x.device)
            if self._branch and compat.is_paged(self):  # it stays in VRAM for as long as its weight does
                self.__dict__["_factors"] = factors if compat.is_paged_in(self) else self._branch.in_ram
            return self._run(x, weight, bias, factors, around)
        finally:
            comfy.ops.uncast_bias_weight(self, *cast)


def _fused(
    layer: Any, x: Tensor, act: str | None, act_weight: Tensor | None, eps: float,
    residual: Tensor | None, residual_scale: Tensor | None,
) -> Tensor | None:  # fmt: skip
    around = layout.fusion_for(layer.out_features, x, act, act_weight, eps, residual, residual_scale)
    return around and layer(x, around=around)


compat.fuse_input_act(W6A8Linear, _fused)


def from_tensors(
    tensors: dict[str, Tensor], shape: tuple[int, ...], bias: Tensor | None, dtype: torch.dtype, weight_only: bool
) -> nn.Module:
    """A layer made of stored tensors, in any format that ComfyUI loads."""
    layer = compat.MixedLinear(shape[1], shape[0], bias=False)
    layer.factory_kwargs = {"device": None, "dtype": dtype}
    layer._full_precision_mm = weight_only
    layer.load_state_dict(compat.relabel(dict(tensors)), strict=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().to(dtype, copy=True), requires_grad=False)
    return W6A8Linear(layer.weight, layer.bias, weight_only) if layout.is_six_bit(layer.weight) else layer


def adopted(model: nn.Module, weight_only: bool = False) -> dict[str, nn.Module]:
    """The pack's module for each 6-bit layer and bank of experts, by name. They share the packed bytes."""
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if is_six_bit_layer(module):
            layers[name] = W6A8Linear(module.weight, None if module.bias is None else module.bias.clone(), weight_only)
        elif is_six_bit_bank(module):
            layers[name] = W6A8Experts(module, weight_only)
    return layers


def adopt(model: nn.Module, weight_only: bool = False) -> int:
    """Move the 6-bit layers of a model that nobody else holds onto the pack's kernels. Returns how many."""
    layers = adopted(model, weight_only)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    streamline(model)
    return len(layers)


def streamline(model: nn.Module) -> None:
    """Cut needless work around the layers of a model that nobody else holds."""
    skip_needless_casts(model)
    quicken_head_norms(model)
    defer_activations(model, lambda layer: isinstance(layer, W6A8Linear))


def is_six_bit_layer(module: nn.Module) -> bool:
    return compat.is_linear(module) and layout.is_six_bit(module.weight)


def six_bit_format(module: Any) -> Format:
    """From the weight itself: a stock loader's marker may lack the sizes, or say 4 bits."""
    packed = layout.unwrap(module.weight)
    return Format(W6A8, packed.group_size, packed.rotation)
