"""The state of a quantized layer under the LoRAs of the clone that is loaded."""

from __future__ import annotations

from typing import NamedTuple

import comfy.model_management
import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor, nn

from ...kernels.types import Layer
from ...ops.tensor.change import Factors
from ..host import compat
from ..lora.branch import Branch
from ..lora.merge import Merge


class KeptOperands(NamedTuple):
    """A layer's checked operands, with what they were made from. Making them costs as much CPU time as a launch."""

    weight: Tensor
    bias: Tensor | None
    factors: Factors | None
    dtype: torch.dtype
    layer: Layer


class PatchedWeight:
    """It is no child module, because ComfyUI never offloads a module that has children."""

    def __init__(self) -> None:
        self.branch: Branch | None = None
        self.factors: Factors | None = None  # of the branch
        self.device: torch.device | None = None  # of the factors
        self.merge: Merge | None = None  # that is in the layer's weight
        self.original: QuantizedTensor | None = None  # the weight without it, in RAM
        self.kept: KeptOperands | None = None
        self.keeps_factors = False  # in VRAM, even while dynamic VRAM streams the weight

    def unpatched(self, layer: nn.Module) -> QuantizedTensor:
        """The layer's own weight, whichever clone is loaded."""
        return layer.weight if self.original is None else self.original

    def use(self, layer: nn.Module, branch: Branch | None, work_device: torch.device) -> None:
        """Give the layer the weight and the factors of `branch`, where its weight is."""
        if branch is self.branch:
            return
        weight: QuantizedTensor = layer.weight
        if (merge := branch.merge if branch else None) is not self.merge:
            original = weight.to("cpu") if self.original is None else self.original
            wanted = merge.weight(original, work_device) if merge else original
            layer.weight = nn.Parameter(wanted.to(weight.device), requires_grad=False)
            self.merge, self.original = merge, original if merge else None
        if branch:
            branch.build(layer.weight, work_device)
        self.branch, self.device = branch, None
        self.move(weight.device)

    def move(self, device: torch.device) -> None:
        if device != self.device:
            self.kept = None
            self.factors, self.device = self.branch.factors(device) if self.branch else None, device

    def streamed(self, layer: nn.Module, device: torch.device, stream: torch.Stream | None) -> Factors | None:
        """The factors for one call. They follow the weight on `stream`, so that no kernel waits for the bus twice."""
        if self.branch is None or self.factors is None:
            return None
        if compat.is_paged(layer):
            place = device if self.keeps_factors or compat.is_paged_in(layer) else torch.device("cpu")
            if place != self.device:
                with compat.outliving_the_block():
                    self.move(place)
        if self.device == device:
            return self.factors

        if device.type == "cuda" and not comfy.model_management.args.disable_pinned_memory:
            self.branch.pin()
        if stream is None:
            return self.branch.factors(device)
        with stream.as_context(stream):  # type: ignore[attr-defined]
            factors = self.branch.factors(device)
        comfy.model_management.sync_stream(device, stream)
        return factors
