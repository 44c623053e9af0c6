"""The input of a layer, with its activation still to be done by that layer's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...kernels import Fusion
from ...kernels.unfused import activate

_NOTHING = torch.empty(0, device="cpu")


class Deferred(Tensor):
    """Stands for `activate(source, fusion)`. Any use but the expected one computes that, once, and gets it instead."""

    source: Tensor
    fusion: Fusion | None  # None once `source` is the result

    @staticmethod
    def of(source: Tensor, fusion: Fusion) -> Deferred:
        promise = Tensor._make_subclass(Deferred, _NOTHING)
        promise.source, promise.fusion = source, fusion
        return promise

    def computed(self) -> Tensor:
        if self.fusion is not None:
            self.source, self.fusion = activate(self.source, self.fusion), None
        return self.source

    def of_rows(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """The result for the rows that `choose` picks. The rest stay deferred."""
        fusion = self.fusion or Fusion()
        return activate(
            choose(self.source), Fusion(fusion.act, lead=None if fusion.lead is None else choose(fusion.lead))
        )

    def _after(self, lead: Tensor, dim: object) -> Deferred | None:
        x, fusion = self.source, self.fusion
        if fusion is None or fusion.lead is not None or type(lead) is not Tensor or lead.requires_grad:
            return None
        alike = (lead.shape[:-1], lead.dtype, lead.device) == (x.shape[:-1], x.dtype, x.device)
        if alike and dim in (-1, x.dim() - 1) and lead.numel() and not lead.shape[-1] % 16:
            return Deferred.of(x, Fusion(fusion.act, lead=lead))
        return None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.cat and args and len(args[0]) == 2 and type(args[0][1]) is cls and "out" not in kwargs:
            joined = args[0][1]._after(args[0][0], args[1] if len(args) > 1 else kwargs.get("dim"))
            if joined is not None:
                return joined
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)
