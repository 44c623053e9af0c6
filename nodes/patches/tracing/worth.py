"""Whether tracing a call can pay. It costs CPU time, which is free only while the GPU is busy."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...host import compat

# That a block's layers must take at the card's peak rate. The whole block then takes about three times as long. It is
# a rule and no timing, so that a seed gives the same picture at every start.
LEAST_SECONDS = 0.7e-3
_SHARE_FOR_A_REPLAY = 0.1  # of that time
_PEAK_OF_AN_SM = 5e12  # INT8 operations a second, on an RTX card
_PEAK_OF_A_DATA_CENTRE_SM = 15e12  # compute capability 9 and 10


@cache
def _peak_rate(device: torch.device) -> float:
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count * (_PEAK_OF_A_DATA_CENTRE_SM if card.major in (9, 10) else _PEAK_OF_AN_SM)


def _tokens(tensor: Tensor) -> int:
    """Of each batch item."""
    return len(tensor) if tensor.ndim == 2 else tensor.shape[1:-1].numel()


class Work:
    """Of one block."""

    def __init__(self, block: nn.Module) -> None:
        layers: list[Any] = list(filter(compat.is_linear, block.modules()))
        self._widths = {layer.in_features for layer in layers}
        self._weights = sum(layer.in_features * layer.out_features for layer in layers)

    def streams(self, arguments: Iterable[Any]) -> list[Tensor]:
        """Those that may be tokens for its layers, the largest first. A text that is being generated has too few."""
        given = [item for one in arguments for item in (one if type(one) in (list, tuple) else (one,))]
        tensors = [item for item in given if isinstance(item, Tensor) and _tokens(item) > 1]
        return sorted((t for t in tensors if t.shape[-1] in self._widths), key=Tensor.numel, reverse=True)

    def operations(self, streams: list[Tensor]) -> float:
        """Streams of one width are taken to have a share of the layers each."""
        width = streams[0].shape[-1]
        return 2 * streams[0].numel() / width * self._weights / sum(stream.shape[-1] == width for stream in streams)

    def is_worth_tracing(self, streams: list[Tensor], may_replay: bool = False) -> bool:
        if not streams:
            return False
        seconds = LEAST_SECONDS * (_SHARE_FOR_A_REPLAY if may_replay else 1)
        return not streams[0].is_cuda or self.operations(streams) >= seconds * _peak_rate(streams[0].device)
