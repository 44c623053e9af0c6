"""What every module with a packed weight shares."""

from __future__ import annotations

from typing import Any

from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...kernels.tally import Tally
from ...ops.formats import MARKER, WEIGHT_ONLY, Format, marker_tensor
from ...ops.tensor import layout
from ..host import compat


def _stored(name: str) -> property:
    def read(layer: PackedLayer) -> Tensor:
        if (tensor := layer.state_dict().get(name)) is None:
            raise AttributeError(name)
        return tensor

    return property(read)


def is_marked_full_precision(module: Any) -> bool:
    """Whether the file of a packed layer, the pack's or a stock loader's, forbids quantizing its activations."""
    if isinstance(module, PackedLayer):
        return module.marked_full_precision
    # A bank comes to a stock loader as a bare weight, with no marker.
    return bool(getattr(module, "_full_precision_mm_config", False)) or layout.WEIGHT_ONLY in module.weight._layout_cls


class PackedLayer(nn.Module):
    """It goes before one of ComfyUI's mixed-precision classes. `kinds.KINDS` lists the results."""

    weight: QuantizedTensor
    bias: Tensor | None
    in_features: int
    out_features: int
    marked_full_precision = False  # by its file. The input `weight_only` has the same effect, but is never saved

    # Nodes look up every key of the state dict as an attribute.
    weight_s_rel = _stored("weight_s_rel")
    weight_s_channel = _stored("weight_s_channel")
    weight_codebook = _stored("weight_codebook")
    weight_scale = _stored("weight_scale")
    comfy_quant = _stored(MARKER)

    @classmethod
    def replaces(cls, module: nn.Module) -> bool:
        """Whether `module` is of this kind, and has a weight that the pack's kernels run."""
        raise NotImplementedError

    @classmethod
    def like(cls, module: Any, weight_only: bool) -> PackedLayer:
        """The pack's module in place of one that it `replaces`. They share the packed bytes."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, module: Any, weight_only: bool) -> Any:
        """One `like` the module, which keeps to the module's marker."""
        marked = is_marked_full_precision(module)
        layer = cls.like(module, weight_only or marked)
        layer.marked_full_precision = marked
        return layer

    def _hold(self, weight: QuantizedTensor, bias: Tensor | None, weight_only: bool) -> None:
        self.factory_kwargs = {"device": None, "dtype": weight.dtype}
        self.weight = nn.Parameter(layout.wrap(layout.unwrap(weight), weight.dtype, weight_only), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.weight_function: list[Any] = []
        self.bias_function: list[Any] = []
        # Newer ComfyUIs switch the first while they generate text, and take the second for the user's wish.
        self._full_precision_mm = self._full_precision_mm_config = weight_only
        self.layout_type, self.quant_format = self.weight._layout_cls, compat.loadable_name(self.format)
        self.calls = Tally()  # by the name of the kernel that ran

    @property
    def format(self) -> Format:
        return layout.format_of(self.weight)

    def marker(self) -> dict[str, Any]:
        return self.format.marker()

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        marker = self.marker() | ({WEIGHT_ONLY: True} if self.marked_full_precision else {})
        state[prefix + MARKER] = marker_tensor(marker)  # the label of ComfyUI 0.33 would call 6 bits 4
        return state
